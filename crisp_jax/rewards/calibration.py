"""Robust sigmoid calibration, which maps a reward model's scores into [0, 1]."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field, FiniteFloat

from crisp_jax.config.training import Method
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.workdir.files import parse, read_json, write_json
from data_gen.common.errors import InputError

VERSION = 1
_Spread = Annotated[FiniteFloat, Field(ge=0)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]


class Sigmoid(NamedTuple):
    """A calibration as traced values, so that changing it compiles nothing."""

    median: ArrayLike
    scale: ArrayLike
    enabled: ArrayLike = True
    clip: ArrayLike = math.inf


UNCALIBRATED = Sigmoid(0.0, 1.0, enabled=False)


def calibrate(scores: Float[Array, "..."], sigmoid: Sigmoid) -> Float[Array, "..."]:
    """r_culture = sigmoid(clip((s - median) / scale)), or the raw score if calibration is off."""
    z = (scores - sigmoid.median) / sigmoid.scale
    squashed = jax.nn.sigmoid(jnp.clip(z, jnp.negative(sigmoid.clip), sigmoid.clip))
    return jnp.where(sigmoid.enabled, squashed, scores)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Robust statistics of one reward model's scores, and how they are applied."""

    median: FiniteFloat
    iqr: _Spread
    mad: _Spread
    count: int
    weights: str  # The fingerprint of the weights that gave the scores.
    data: str = "validation"  # Where the scores came from: the source, then a fingerprint.
    method: Method = "iqr"
    temperature: _Positive = 1.0
    floor: _Positive = 1e-3
    clip: _Spread = 0.0  # 0 is none.

    @classmethod
    def fit(cls, scores: Sequence[float], weights: str) -> "Calibration":
        if len(scores) < 2 or not np.isfinite(scores).all():
            raise InputError(
                f"Calibration needs two or more scores, all finite; {np.isfinite(scores).sum()} "
                f"of {len(scores)} are. Add validation data, or train the reward model again."
            )
        low, median, high = np.percentile(scores, [25, 50, 75])
        mad = np.median(np.abs(np.asarray(scores) - median))
        return cls(float(median), float(high - low), float(mad), len(scores), weights)

    @property
    def scale(self) -> float:
        # Either constant turns its statistic into the standard deviation of a normal sample.
        spread = 1.4826 * self.mad if self.method == "mad" else self.iqr / 1.349
        return self.temperature * max(spread, self.floor)

    @property
    def sigmoid(self) -> Sigmoid:
        return Sigmoid(self.median, self.scale, self.method != "none", self.clip or math.inf)

    def save(self, path: epath.PathLike) -> None:
        """`scale` follows from the rest, and is stored for other programs to read."""
        write_json(path, {"version": VERSION, **dataclasses.asdict(self), "scale": self.scale})

    @classmethod
    def read(cls, path: epath.PathLike) -> "Calibration":
        fix = "Remove the file, and run `crisp calibrate` again"
        return parse(path, read_json(path, VERSION), cls, fix)

    @classmethod
    def load(cls, path: epath.PathLike, model: ModelFolder) -> "Calibration":
        """Reads a stored calibration, and refuses one that was fitted on other weights."""
        calibration = cls.read(path)
        if calibration.weights != model.files.fingerprint():
            raise InputError(
                f"{path} is a calibration for other weights than those of {model.name}. "
                "Run `crisp calibrate` again."
            )
        return calibration
