"""From a group's rewards to each response's advantage."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def group_advantages(
    rewards: Float[Array, "B G"], *, threshold: float, divide_by_std: bool
) -> Float[Array, "B G"]:
    """A = (r - mean) / (std + 1e-6) in each group, with the sample standard deviation.

    A group whose rewards differ by no more than `threshold` gets zeros, not amplified rounding.
    """
    advantages = rewards - rewards.mean(-1, keepdims=True)
    if divide_by_std:
        advantages /= rewards.std(-1, ddof=1, keepdims=True) + 1e-6
    return jnp.where(jnp.ptp(rewards, axis=-1, keepdims=True) > threshold, advantages, 0)
