"""A user's own rewards, which are functions of text."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from crisp_jax.data.examples import Example
from crisp_jax.sampling.format import Output
from data_gen.common.errors import InputError

# From (examples, outputs), one of each a response, to a number for each.
RewardFunction = Callable[[Sequence[Example], Sequence[Output]], Sequence[float]]


class JudgedReward(Protocol):
    """Named [B, G] terms from a judge outside the graph. `progress` runs from 0 to 1."""

    def __call__(
        self, examples: Sequence[Example], outputs: Sequence[Sequence[Output]], progress: float
    ) -> dict[str, np.ndarray]: ...

    def fingerprint(self) -> str: ...


def reward_name(fn: RewardFunction) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def call_reward(
    fn: RewardFunction, examples: Sequence[Example], outputs: Sequence[Output]
) -> np.ndarray:
    values = np.asarray(fn(examples, outputs))
    if values.shape != (len(outputs),) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The reward function {reward_name(fn)} gave {values.dtype} values of shape "
            f"{values.shape}. Return a list of {len(outputs)} numbers, one for each output."
        )
    return values
