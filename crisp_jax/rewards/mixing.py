"""From the terms of a reward to one number for each response."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


def mix(
    terms: Mapping[str, Float[Array, "B G"]], weights: Mapping[str, ArrayLike]
) -> Float[Array, "B G"]:
    """r = Σ weight × term. CRISP's is r_culture + λ p_grounded."""
    return jnp.stack([weights[name] * values for name, values in terms.items()]).sum(0)


def overlong(used: Float[Array, "B G"], last_share: float) -> Float[Array, "B G"]:
    """DAPO's soft penalty: 0 until only `last_share` of the length limit is left, and -1 at it."""
    return jnp.minimum((1 - used) / last_share - 1, 0)


def penalise_invalid(
    rewards: Float[Array, "B G"],
    valid: Bool[Array, "B G"],
    *,
    margin: ArrayLike,
    penalty: float = 0.0,
) -> Float[Array, "B G"]:
    """Gives an invalid output its group's lowest valid reward less `margin`.

    A flat zero would drown the differences among the valid ones. All-invalid groups get zeros.
    With a `penalty`, it gets minus that, unless the other rule gives less.
    """
    lowest = jnp.min(rewards, axis=-1, keepdims=True, where=valid, initial=jnp.inf) - margin
    if penalty:
        return jnp.where(valid, rewards, jnp.minimum(-penalty, lowest))
    return jnp.where(valid, rewards, jnp.where(jnp.isfinite(lowest), lowest, 0))
