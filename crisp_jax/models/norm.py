"""RMSNorm and LayerNorm, computed in f32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.linear import WeightSpec


def rms_normalised(x: Float[Array, "... D"], eps: float) -> Float[Array, "... D"]:
    """Returns `x` in f32, divided by its root mean square."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class Norm(nnx.Module):
    """RMSNorm, or with `centred_norms` LayerNorm."""

    def __init__(self, spec: WeightSpec, size: int, arch: Architecture) -> None:
        self.weight = spec.weight((None, size))
        self.eps, self.offset = arch.norm_eps, arch.norm_offset
        self.is_centred = arch.centred_norms

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        x32 = x.astype(jnp.float32)
        x32 = x32 - x32.mean(-1, keepdims=True) if self.is_centred else x32
        weight = self.weight[...]
        scale = weight.astype(float) + self.offset if self.offset else weight
        return (rms_normalised(x32, self.eps) * scale).astype(x.dtype)
