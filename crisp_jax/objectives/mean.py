"""Means that add up exactly over the rounds of a step."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


class Mean(NamedTuple):
    """A sum and a weight. With no weight, the sum is taken as already divided."""

    total: ArrayLike
    weight: ArrayLike = 0.0

    @classmethod
    def of(cls, values: ArrayLike, weights: Array) -> "Mean":
        """The weighted mean. A value with no weight may be anything, NaN included."""
        weights = weights.astype(jnp.float32)
        return cls(jnp.sum(jnp.where(weights > 0, values, 0) * weights), weights.sum())

    @property
    def value(self) -> Array:
        return self.total / jnp.where(self.weight > 0, self.weight, 1)  # type: ignore[operator]
