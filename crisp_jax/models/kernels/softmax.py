"""A softmax-weighted mean of values, taken a block of keys at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

MASKED = -1e30  # Finite, so that a query with nothing to see gives no NaN.
ATTENTION_OUTPUT = "attention_output"  # Names what a kernel's backward pass needs, for remat.


class Partial(NamedTuple):
    """Attention over some of the keys. Weights are exp(score - top), and add up to `total`."""

    mixed: Float[Array, "... Q K"]
    top: Float[Array, "... Q"]
    total: Float[Array, "... Q"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Partial":
        # Above a masked score, which then weighs nothing even where no key is seen.
        return cls(jnp.zeros(shape), jnp.full(shape[:-1], MASKED / 2, float), jnp.zeros(shape[:-1]))

    def extend(self, scores: Float[Array, "... Q L"], values: Float[Array, "... L K"]) -> "Partial":
        top = jnp.maximum(self.top, scores.max(-1))
        weights, old = jnp.exp(scores - top[..., None]), jnp.exp(self.top - top)
        mixed = old[..., None] * self.mixed + product(weights, values)
        return Partial(mixed, top, old * self.total + weights.sum(-1))

    def merge(self, other: "Partial") -> "Partial":
        top = jnp.maximum(self.top, other.top)
        a, b = jnp.exp(self.top - top), jnp.exp(other.top - top)
        mixed = a[..., None] * self.mixed + b[..., None] * other.mixed
        return Partial(mixed, top, a * self.total + b * other.total)

    @property
    def mean(self) -> Float[Array, "... Q K"]:
        return self.mixed / jnp.where(self.total > 0, self.total, 1)[..., None]


def capped(scores: Array, cap: float) -> Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


def cap_slope(after: Array, cap: float) -> Array:
    """The derivative of `capped`, from its result. It is 0 at a masked score."""
    return 1 - jnp.clip(after / cap, -1, 1) ** 2


def product(a: Float[Array, "... M K"], b: Float[Array, "... K N"]) -> Float[Array, "... M N"]:
    """a @ b in f32, computed in the precision of `b`."""
    return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=jnp.float32)
