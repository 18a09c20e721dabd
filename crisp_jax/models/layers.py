"""The parts of a decoder block.

A new module holds shapes, not arrays, so that layouts and memory are known before anything loads.
Each weight names its logical axes, and modules have transformers' names and layouts.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from crisp_jax.models.architecture import Architecture, LayerKind
from crisp_jax.models.products import project
from crisp_jax.parallel.runtime import Runtime

Kept = TypeVar("Kept")


class Frozen(nnx.Variable):
    """A weight that is not trained. Trained ones are `nnx.Param`."""


class WeightSpec(NamedTuple):
    """How the weights of one part of the model are declared."""

    trained: bool
    dtype: str
    stack: tuple[int, ...] = ()  # (layers,) for blocks that are scanned.
    lora_rank: int = 0
    lora_alpha: float = 0.0

    def weight(self, *axes: tuple[str | None, int]) -> nnx.Variable:
        """An abstract weight with the given (logical name, size) axes; trained ones are f32."""
        shape = (*self.stack, *(size for _, size in axes))
        names = (*(None for _ in self.stack), *(name for name, _ in axes))
        kind, dtype = (nnx.Param, "float32") if self.trained else (Frozen, self.dtype)
        return kind(jax.ShapeDtypeStruct(shape, dtype), axes=names)


class Linear(nnx.Module):
    """x W^T + b, plus a low-rank adapter (LoRA) where the spec asks for one."""

    def __init__(
        self,
        spec: WeightSpec,
        inputs: tuple[str | None, int],
        outputs: tuple[str | None, int],
        *,
        bias: bool = False,
    ) -> None:
        self.weight = spec.weight(outputs, inputs)
        self.bias = spec.weight(outputs) if bias else None
        adapter, rank = spec._replace(trained=True), (None, spec.lora_rank)
        self.lora_a = adapter.weight(rank, inputs) if spec.lora_rank else None
        self.lora_b = adapter.weight(outputs, rank) if spec.lora_rank else None
        self.lora_scale = spec.lora_alpha / max(spec.lora_rank, 1)

    def __call__(self, x: Float[Array, "... I"], runtime: Runtime) -> Float[Array, "... O"]:
        y = project(x, self.weight[...], runtime)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = project(x, self.lora_a[...], runtime)
            y += self.lora_scale * project(narrow, self.lora_b[...], runtime)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, spec: WeightSpec, size: int, eps: float) -> None:
        self.weight = spec.weight((None, size))
        self.eps = eps

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


class Rotary(NamedTuple):
    """The rotary embedding of some positions, made once for all layers of a kind."""

    cos: Float[Array, "B T 1 K/2"]
    sin: Float[Array, "B T 1 K/2"]

    @classmethod
    def at(cls, positions: Int[Array, "B T"], kind: LayerKind) -> "Rotary":
        angles = positions[..., None, None] * jnp.array(kind.rope_frequencies, jnp.float32)
        return cls(kind.rope_scale * jnp.cos(angles), kind.rope_scale * jnp.sin(angles))

    def __call__(self, x: Float[Array, "B T H K"]) -> Float[Array, "B T H K"]:
        a, b = jnp.split(x, 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture) -> None:
        width = ("embed", arch.width)
        queries, keys = (("heads", n * arch.head_size) for n in (arch.heads, arch.kv_heads))
        self.q_proj = Linear(spec, width, queries, bias=arch.qkv_bias)
        self.k_proj = Linear(spec, width, keys, bias=arch.qkv_bias)
        self.v_proj = Linear(spec, width, keys, bias=arch.qkv_bias)
        self.o_proj = Linear(spec, queries, width, bias=arch.out_bias)
        self.q_norm = RMSNorm(spec, arch.head_size, arch.norm_eps) if arch.qk_norm else None
        self.k_norm = RMSNorm(spec, arch.head_size, arch.norm_eps) if arch.qk_norm else None
        self.head_size = arch.head_size

    def __call__(
        self,
        x: Float[Array, "B T D"],
        rotary: Rotary,
        attend: Callable[[Array, Array, Array], tuple[Array, Kept]],
        runtime: Runtime,
    ) -> tuple[Float[Array, "B T D"], Kept]:
        def heads(projection: Linear) -> Array:
            split = projection(x, runtime).reshape(*x.shape[:2], -1, self.head_size)
            return runtime.constrain(split, "batch", None, "heads")

        q, k, v = heads(self.q_proj), heads(self.k_proj), heads(self.v_proj)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed, kept = attend(rotary(q), rotary(k), v)
        mixed = runtime.constrain(mixed.reshape(*x.shape[:2], -1), "batch", None, "heads")
        return self.o_proj(mixed, runtime), kept


class MLP(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture) -> None:
        width, inner = ("embed", arch.width), ("mlp", arch.mlp_width)
        self.gate_proj = Linear(spec, width, inner, bias=arch.mlp_bias)
        self.up_proj = Linear(spec, width, inner, bias=arch.mlp_bias)
        self.down_proj = Linear(spec, inner, width, bias=arch.mlp_bias)

    def __call__(self, x: Float[Array, "B T D"], runtime: Runtime) -> Float[Array, "B T D"]:
        gate = runtime.constrain(self.gate_proj(x, runtime), "batch", None, "mlp")
        up = runtime.constrain(self.up_proj(x, runtime), "batch", None, "mlp")
        return self.down_proj(jax.nn.silu(gate) * up, runtime)


class Block(nnx.Module):
    """One layer, or a stack of them to scan over."""

    def __init__(self, spec: WeightSpec, arch: Architecture) -> None:
        self.input_layernorm = RMSNorm(spec, arch.width, arch.norm_eps)
        self.self_attn = Attention(spec, arch)
        self.post_attention_layernorm = RMSNorm(spec, arch.width, arch.norm_eps)
        self.mlp = MLP(spec, arch)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        rotary: Rotary,
        attend: Callable[[Array, Array, Array], tuple[Array, Kept]],
        runtime: Runtime,
    ) -> tuple[Float[Array, "B T D"], Kept]:
        """`attend(q, k, v)` says who sees whom. It also returns what it keeps, such as a cache."""

        def normed(norm: RMSNorm, x: Array) -> Array:
            return runtime.constrain(norm(x), "batch")

        mixed, kept = self.self_attn(normed(self.input_layernorm, x), rotary, attend, runtime)
        x = runtime.constrain(x + mixed, "batch", None, "width")
        x += self.mlp(normed(self.post_attention_layernorm, x), runtime)
        return runtime.constrain(x, "batch", None, "width"), kept
