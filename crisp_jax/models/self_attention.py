"""Attention's projections, norms and rotary embedding. Its caller brings the mask or the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from crisp_jax.models.architecture import Architecture, AttentionKind, MixerKind
from crisp_jax.models.linear import Linear, WeightSpec
from crisp_jax.models.norm import Norm, rms_normalised
from crisp_jax.parallel.runtime import Runtime


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotary:
    """The rotary embedding (RoPE) of some positions, computed once for all layers of a kind."""

    cos: Float[Array, "B T 1 F"]
    sin: Float[Array, "B T 1 F"]

    @classmethod
    def at(cls, positions: Int[Array, "B T"], kind: MixerKind) -> "Rotary | None":
        """Returns None for a layer that has no attention."""
        if not isinstance(kind, AttentionKind):
            return None
        angles = positions[..., None, None] * jnp.array(kind.rope_frequencies, jnp.float32)
        return cls(kind.rope_scale * jnp.cos(angles), kind.rope_scale * jnp.sin(angles))

    def __call__(self, x: Float[Array, "B T H K"], interleaved: bool) -> Float[Array, "B T H K"]:
        """Interleaved pairs come back as two halves, in queries and keys alike."""
        F = self.cos.shape[-1]
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :F], x[..., F : 2 * F])
        parts = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, x[..., 2 * F :]]
        return jnp.concatenate(parts, axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture, kind: AttentionKind) -> None:
        width, K, has_keys = ("embed", arch.width), kind.head_size, kind.has_cache
        queries, keys = ("heads", arch.heads * K * (1 + arch.attention_gate)), kind.kv_heads * K

        def to_keys() -> Linear:
            return Linear(spec, width, ("heads", keys), bias=arch.qkv_bias)

        self.q_proj = Linear(spec, width, queries, bias=arch.qkv_bias)
        self.k_proj = to_keys() if has_keys else None
        self.v_proj = to_keys() if has_keys and kind.has_values else None
        self.o_proj = Linear(spec, ("heads", arch.heads * K), width, bias=arch.out_bias)
        self.q_norm = Norm(spec, K, arch) if arch.qk_norm else None
        self.k_norm = Norm(spec, K, arch) if arch.qk_norm and has_keys else None
        self.arch, self.kv_heads, self.query_scale = arch, kind.kv_heads, kind.query_scale

    def __call__(
        self,
        x: Float[Array, "B T D"],
        rotary: Rotary,
        attend: Callable[..., tuple[Array, Any]],
        runtime: Runtime,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """Returns the output, and what `attend(q, k, v)` returns beside its own.

        A layer that reads another's keys and values gives None for both.
        """
        arch, interleaved = self.arch, self.arch.rope_is_interleaved

        def heads(projection: Linear, count: int) -> Array:
            split = projection(x, runtime).reshape(*x.shape[:2], count, -1)
            return runtime.constrain(split, "batch", None, "heads")

        q, k, v = heads(self.q_proj, arch.heads), None, None
        q, gate = jnp.split(q, 2, axis=-1) if arch.attention_gate else (q, None)
        q = q if self.q_norm is None else self.q_norm(q)
        q = q if self.query_scale == 1 else q * self.query_scale
        if self.k_proj is not None:
            k = heads(self.k_proj, self.kv_heads)
            v = k if self.v_proj is None else heads(self.v_proj, self.kv_heads)
            v = rms_normalised(v, arch.norm_eps).astype(v.dtype) if arch.value_norm else v
            k = rotary(k if self.k_norm is None else self.k_norm(k), interleaved)
        output, kept = attend(rotary(q, interleaved), k, v)
        output = output if gate is None else output * jax.nn.sigmoid(gate)
        output = runtime.constrain(output.reshape(*x.shape[:2], -1), "batch", None, "heads")
        return runtime.split_width(self.o_proj(output, runtime)), kept
