"""Matrix products, in the form that suits the device."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from crisp_jax.parallel.runtime import Runtime

_FEW_ROWS = 32
_keep = jax.lax.optimization_barrier  # Stops XLA from swapping the sides of a product back.


def project(
    x: Float[Array, "... I"], weight: Float[Array, "O I"], runtime: Runtime, *, dtype: str = ""
) -> Float[Array, "... O"]:
    """x Wᵀ, computed in the precision of `x`, with a result in `dtype` if that is given."""
    weight = weight.astype(x.dtype)
    if not _f32_on_cpu(x, runtime):
        return _product(x, weight, True, dtype)
    if math.prod(x.shape[:-1]) > _FEW_ROWS:
        return _cpu_product(x, weight, True)
    # The right-hand side is repacked for each product. In decoding, that must not be the weight.
    return jnp.moveaxis(_keep(jnp.tensordot(weight, _keep(jnp.moveaxis(x, -1, 0)), 1)), 0, -1)


def batched_product(
    a: Float[Array, "*batch M K"], b: Float[Array, "*batch K N"], runtime: Runtime
) -> Float[Array, "*batch M N"]:
    """a @ b in f32, computed in the precision of `b`."""
    a = a.astype(b.dtype)
    if _f32_on_cpu(a, runtime):
        return _cpu_product(a, b, False)
    return _product(a, b, False, "float32")


def _f32_on_cpu(x: Array, runtime: Runtime) -> bool:
    return runtime.platform == "cpu" and x.dtype == jnp.float32


def _product(a: Array, b: Array, transposed: bool, dtype: str = "") -> Array:
    """a @ b, or a @ bᵀ for a matrix `b`."""
    spec = "...k,nk->...n" if transposed else "...mk,...kn->...mn"
    return jnp.einsum(spec, a, b, preferred_element_type=dtype or None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_product(a: Array, b: Array, transposed: bool) -> Array:
    return _product(a, b, transposed)


def _forward(a: Array, b: Array, transposed: bool) -> tuple[Array, tuple[Array, Array]]:
    return _product(a, b, transposed), (a, b)


def _backward(transposed: bool, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """b's gradient is aᵀ @ grad, and a CPU has to copy one side to transpose it.

    This copies the narrower one. Left to itself XLA may take the other, and fuse the copy with
    the arithmetic before it into a scalar loop that is slower than the product.
    """
    a, b = saved
    rows, grads = (x.reshape(*b.shape[:-2], -1, x.shape[-1]) for x in (a, grad))
    left, right = (grads, rows) if transposed else (rows, grads)
    if left.shape[-1] <= right.shape[-1]:
        b_grad = _keep(_keep(left.mT) @ right)
    else:
        b_grad = _keep(_keep(right.mT) @ left).mT
    return grad @ (b if transposed else b.mT), b_grad


_cpu_product.defvjp(_forward, _backward)
