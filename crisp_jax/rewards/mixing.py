"""From the parts of a reward to one number for each response."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


def mix(
    culture: Float[Array, "B G"], grounded: Float[Array, "B G"], weight: ArrayLike, *, convex: bool
) -> Float[Array, "B G"]:
    """r = r_culture + λ p_grounded, or (1 - λ) r_culture + λ p_grounded if `convex`."""
    return (culture - weight * culture if convex else culture) + weight * grounded


def penalise_invalid(
    rewards: Float[Array, "B G"], valid: Bool[Array, "B G"], *, margin: float, penalty: float = 0.0
) -> Float[Array, "B G"]:
    """Gives an invalid output its group's lowest valid reward less `margin`, or else -`penalty`.

    A flat zero would drown the differences among the valid ones. All-invalid groups get zeros.
    """
    if penalty:
        return jnp.where(valid, rewards, -penalty)
    lowest = jnp.min(rewards, axis=-1, keepdims=True, where=valid, initial=jnp.inf)
    return jnp.where(valid, rewards, jnp.where(jnp.isfinite(lowest), lowest - margin, 0))
