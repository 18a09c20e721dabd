"""From a batch's rewards to each response's advantage."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

Rewards = Float[Array, "B G"]
_LEAST_STD = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvantageOptions:
    advantage: str = "group"
    divide_by_std: bool = True
    signal_threshold: float = 1e-4


def in_group(rewards: Rewards, divide: bool) -> Rewards:
    """A = (r - the group's mean) / the group's sample standard deviation."""
    spread = rewards.std(-1, ddof=1, keepdims=True) + _LEAST_STD if divide else 1
    return (rewards - rewards.mean(-1, keepdims=True)) / spread


def in_batch(rewards: Rewards, divide: bool) -> Rewards:
    """A = (r - the group's mean) / the whole batch's sample standard deviation."""
    return in_group(rewards, False) / (rewards.std(ddof=1) + _LEAST_STD if divide else 1)


def leave_one_out(rewards: Rewards, _: bool) -> Rewards:
    """A = r - the mean of the group's others (Ahmadian et al., 2024). It is never divided."""
    G = rewards.shape[-1]
    return in_group(rewards, False) * G / (G - 1)


_ADVANTAGES = {"group": in_group, "batch": in_batch, "rloo": leave_one_out}


def advantages_of(rewards: Rewards, options: AdvantageOptions) -> Rewards:
    """A group whose rewards differ by no more than the threshold gets zeros, not loud rounding."""
    advantages = _ADVANTAGES[options.advantage](rewards, options.divide_by_std)
    has_signal = jnp.ptp(rewards, axis=-1, keepdims=True) > options.signal_threshold
    return jnp.where(has_signal, advantages, 0)
