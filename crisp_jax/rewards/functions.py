"""Rewards that are made from text, on the host."""

import dataclasses
import pkgutil
import runpy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from crisp_jax.data.examples import Example
from crisp_jax.sampling.format import Output
from data_gen.common.errors import InputError

# From (examples, outputs), one of each a response, to a number for each.
RewardFunction = Callable[[Sequence[Example], Sequence[Output]], Sequence[float]]


class TextReward(Protocol):
    """Gives [B, G] terms by name, for B examples and the G outputs of each."""

    def __call__(
        self, examples: Sequence[Example], outputs: Sequence[Sequence[Output]]
    ) -> dict[str, np.ndarray]: ...

    def fingerprint(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Functions:
    """The user's own. A term is the sum of its functions."""

    terms: Mapping[str, Sequence[RewardFunction]]

    def __call__(
        self, examples: Sequence[Example], outputs: Sequence[Sequence[Output]]
    ) -> dict[str, np.ndarray]:
        flat = [output for group in outputs for output in group]
        repeated = [example for example in examples for _ in outputs[0]]
        return {
            name: np.sum([_call(fn, repeated, flat) for fn in own], 0, np.float32).reshape(
                len(examples), -1
            )
            for name, own in self.terms.items()
        }

    def fingerprint(self) -> str:
        return ", ".join(reward_name(fn) for own in self.terms.values() for fn in own)


def resolve(source: str) -> Any:
    """What MODULE:NAME, MODULE.NAME or FILE.py:NAME is."""
    file, _, name = source.rpartition(":")
    return runpy.run_path(file)[name] if file.endswith(".py") else pkgutil.resolve_name(source)


def load_function(source: str) -> RewardFunction:
    try:
        fn = resolve(source)
        if not callable(fn):
            raise TypeError("it is not a function")
    except Exception as error:  # The module is the user's own program, and may raise anything.
        raise InputError(
            f"grpo.rewards can't load python:{source} ({type(error).__name__}: {error}). Name a "
            "function in a file, as python:task.py:check, or in an installed module."
        ) from error
    return fn


def reward_name(fn: RewardFunction) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _call(fn: RewardFunction, examples: Sequence[Example], outputs: Sequence[Output]) -> np.ndarray:
    values = np.asarray(fn(examples, outputs))
    if values.shape != (len(outputs),) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The reward function {reward_name(fn)} gave {values.dtype} values of shape "
            f"{values.shape}. Return a list of {len(outputs)} numbers, one for each output."
        )
    return values
