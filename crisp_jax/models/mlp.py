"""A layer's MLP, and its activations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.linear import Linear, WeightSpec
from crisp_jax.parallel.runtime import Runtime

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class XIELU(nnx.Module):
    """An activation with two learned slopes (Huang and Schlag, 2024)."""

    def __init__(self, spec: WeightSpec) -> None:
        self.alpha_p, self.alpha_n = spec.weight((None, 1)), spec.weight((None, 1))
        fixed = spec._replace(trained=False, dtype="float32")
        self.beta, self.eps = fixed.weight((None, 1)), fixed.weight((None, 1))

    def __call__(self, x: Array) -> Array:
        x32, beta = x.astype(jnp.float32), self.beta[...]
        above, below = (jax.nn.softplus(a[...].astype(float)) for a in (self.alpha_p, self.alpha_n))
        curve = (jnp.expm1(jnp.minimum(x32, self.eps[...])) - x32) * (beta + below)
        return (jnp.where(x32 > 0, above * x32 * x32, curve) + beta * x32).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture, size: int) -> None:
        width, inner = ("embed", arch.width), ("mlp", size)
        has_gate = arch.mlp_matrices == 3
        self.gate_proj = Linear(spec, width, inner, bias=arch.mlp_bias) if has_gate else None
        self.act_fn = None if has_gate else XIELU(spec)
        self.up_proj = Linear(spec, width, inner, bias=arch.mlp_bias)
        self.down_proj = Linear(spec, inner, width, bias=arch.mlp_bias)
        self.activation = arch.activation

    def __call__(self, x: Float[Array, "B T D"], runtime: Runtime) -> Float[Array, "B T D"]:
        def widened(projection: Linear | None) -> Array:
            assert projection is not None
            return runtime.constrain(projection(x, runtime), "batch", None, "mlp")

        if self.act_fn is not None:
            inner = self.act_fn(widened(self.up_proj))
        else:
            gate, up = widened(self.gate_proj), widened(self.up_proj)
            inner = ACTIVATIONS[self.activation](gate) * up
        return runtime.split_width(self.down_proj(inner, runtime))
