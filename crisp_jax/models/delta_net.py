"""Gated DeltaNet's projections and gate, and its recurrence over a pack.

transformers stores all queries, then all keys, then all values. We keep each key head's together,
so that a tensor shard has whole heads. `stored_channels` maps one order to the other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from crisp_jax.models.architecture import Architecture, DeltaNetKind
from crisp_jax.models.kernels.delta_rule import DeltaTokens, packed_delta_rule
from crisp_jax.models.linear import BareWeight, Linear, WeightSpec
from crisp_jax.models.norm import rms_normalised
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.runtime import Runtime

EXACT_WEIGHTS = "A_log", "dt_bias", "linear_attn.norm.weight"  # These are in f32 even if frozen.


class Projected(NamedTuple):
    """The tokens before the convolution. `DeltaTokens` describes the fields."""

    x: Float[Array, "*T H channels"]
    g: Float[Array, "*T H R"]
    beta: Float[Array, "*T H R"]


Taps = Float[Array, "H channels taps"]


class DeltaNet(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture, kind: DeltaNetKind) -> None:
        width, each = ("embed", arch.width), ("heads", kind.value_heads)
        channels = "heads", kind.key_heads * kind.channels
        values = "heads", kind.value_heads * kind.value_size
        self.in_proj_qkv = Linear(spec, width, channels)
        self.in_proj_z = Linear(spec, width, values)
        self.in_proj_a, self.in_proj_b = Linear(spec, width, each), Linear(spec, width, each)
        self.conv1d = BareWeight(spec, channels, (None, 1), (None, kind.taps))
        exact = spec._replace(dtype="float32")
        self.A_log, self.dt_bias = exact.weight(each), exact.weight(each)
        self.norm = BareWeight(exact, (None, kind.value_size))
        self.out_proj = Linear(spec, values, width)
        self.kind, self.eps = kind, arch.norm_eps

    def __call__(
        self,
        x: Float[Array, "B T D"],
        recur: Callable[[Projected, Taps], tuple[Array, Any]],
        runtime: Runtime,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """Returns the output, and what `recur` returns beside its own."""
        H = self.kind.key_heads

        def heads(projection: Linear) -> Array:
            split = projection(x, runtime).reshape(*x.shape[:2], H, -1)
            return runtime.constrain(split, "batch", None, "heads")

        rate, bias = (own[...].astype(float).reshape(H, -1) for own in (self.A_log, self.dt_bias))
        g = -jnp.exp(rate) * jax.nn.softplus(heads(self.in_proj_a) + bias)
        beta = jax.nn.sigmoid(heads(self.in_proj_b).astype(float))
        taps = self.conv1d.weight[...].astype(x.dtype).reshape(H, -1, self.kind.taps)
        mixed, kept = recur(Projected(heads(self.in_proj_qkv), g, beta), taps)
        gate = jax.nn.silu(heads(self.in_proj_z).astype(float)).reshape(mixed.shape)
        gated = (rms_normalised(mixed, self.eps) * self.norm.weight[...] * gate).astype(x.dtype)
        gated = runtime.constrain(gated.reshape(*x.shape[:2], -1), "batch", None, "heads")
        return runtime.split_width(self.out_proj(gated, runtime)), kept


def stored_channels(kind: DeltaNetKind) -> np.ndarray:
    """Returns transformers' index for each of our channels."""
    keys, every = kind.key_heads * kind.key_size, np.arange(kind.key_heads * kind.channels)
    parts = np.split(every, [keys, 2 * keys])
    return np.concatenate([part.reshape(kind.key_heads, -1) for part in parts], 1).ravel()


def chunk_size(runtime: Runtime) -> int:
    """Returns how many of a pack's tokens the recurrence takes at once."""
    return 32 if runtime.platform == "cpu" else 64


def packed_recurrence(
    pack: Pack, runtime: Runtime, kind: DeltaNetKind
) -> Callable[[Projected, Taps], Array]:
    """Returns a function from a pack's projected tokens to the recurrence's [N, T, H, R, V]."""
    spans, T = pack.spans, pack.ids.shape[1]
    has_previous = (pack.offset > 0) | (spans.prompt_start < spans.prompt_end)
    layout = spans, jnp.where(has_previous, pack.previous, T)

    def one_row(inputs: Any, taps: Taps) -> Array:
        (x, g, beta), (spans, previous) = jax.tree.map(lambda x: x[0], inputs)
        latest, earlier = [x], previous
        for _ in range(kind.taps - 1):
            latest.insert(0, x.at[earlier].get(mode="fill", fill_value=0))
            earlier = previous.at[earlier].get(mode="fill", fill_value=T)
        tokens = DeltaTokens.convolved(latest, taps, g, beta, kind.key_size)
        return packed_delta_rule(tokens, spans, chunk_size(runtime))[None]

    def recur(tokens: Projected, taps: Taps) -> Array:
        heads = runtime.spec(tokens.x, "batch", None, "heads")
        inputs = (heads, runtime.spec(tokens.x, "batch")), runtime.spec(taps, "heads")
        return runtime.on_each_device(one_row, inputs, heads)((tokens, layout), taps)

    return recur
