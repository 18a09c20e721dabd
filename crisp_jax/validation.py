"""Checks a config's values, before any model loads."""

import difflib
import math
from collections.abc import Callable, Collection
from typing import Any

from ml_collections import ConfigDict

from crisp_jax.config import LATER_KEYS, STAGES, default_config
from crisp_jax.rewards.calibration import METHODS
from crisp_jax.sampling.format import STYLES
from data_gen.errors import InputError, check_choice

_CHOICES: dict[str, tuple[str, ...]] = {
    "schedule": ("cosine", "linear", "constant"),
    "method": METHODS,
    "source": ("validation", "rollouts"),
    "format": STYLES,
    "normalisation": ("token", "sequence", "constant"),
    "reward_path": ("auto", "host"),
}
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "above 0": (
        lambda value: value > 0,
        "batch_size epochs max_pairs buckets logit_chunk keep temperature floor responses "
        "max_prompt_length max_response_length updates_per_rollout beta",
    ),
    "at least 2": (lambda value: value >= 2, "group_size cultures"),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, "top_p"),
    "at least 0 and below 1": (
        lambda value: 0 <= value < 1,
        "b1 b2 clip_low validation_share test_share",
    ),
    "from 0 to 1": (lambda value: 0 <= value <= 1, "warmup_share final_share"),
    "from 1 to 8": (lambda value: 1 <= value <= 8, "cultures"),
    "from 1 to 4": (lambda value: 1 <= value <= 4, "situations"),
    "at least 10": (lambda value: value >= 10, "scenarios"),
    "from 0 to 2**31 - 2": (lambda value: 0 <= value < 2**31 - 1, "seed"),
}
_ALSO_FITS: dict[type, tuple[type, ...]] = {float: (float, int), tuple: (tuple, list)}


def validate_config(config: ConfigDict) -> None:
    """Refuses a value out of range. A number with no range of its own may not be negative."""
    defaults = default_config()
    _check_keys(config, defaults, "", optional={"sweep"})
    with config.unlocked():
        for section, later in LATER_KEYS.items():
            config[section].update({k: v for k, v in later.items() if k not in config[section]})
    for stage in config.stages:
        check_choice("a stage in stages", stage, STAGES)
    _check_value("seed", config.seed)
    for section, block in defaults.items():
        # Evaluations check their own blocks, and the mesh is checked against the devices.
        if isinstance(block, ConfigDict) and section not in ("eval", "llm"):
            _check_keys(config[section], block, f"{section}.")
            for name, value in config[section].items():
                if section != "mesh":
                    _check_value(f"{section}.{name}", value)
    if config.policy.rationale_budget >= config.policy.max_response_length:
        raise InputError(
            "policy.rationale_budget leaves no room for an answer. Set it below "
            f"policy.max_response_length, which is {config.policy.max_response_length}."
        )
    if config.data.validation_share + config.data.test_share >= 1:
        raise InputError("data.validation_share and data.test_share leave nothing to train on.")
    traced = config.logging.profile_steps
    if len(traced) not in (0, 2) or not all(isinstance(step, int) for step in traced):
        raise InputError("logging.profile_steps is a first and a last step, such as (5,7).")


def _check_keys(
    given: ConfigDict, defaults: ConfigDict, prefix: str, optional: Collection[str] = ()
) -> None:
    """A config file can add, drop or retype a key, which a flag can't."""
    if missing := [prefix + key for key in defaults if key not in given]:
        raise InputError(
            f"The config lacks {', '.join(missing)}. Start it from crisp_jax.default_config()."
        )
    for key, value in given.items():
        if key in optional:
            continue
        if key not in defaults:
            nearest = difflib.get_close_matches(key, list(defaults), n=1, cutoff=0)[0]
            raise InputError(f"Unknown config key {prefix}{key}. Did you mean {prefix}{nearest}?")
        kind = type(defaults[key])
        if not isinstance(value, _ALSO_FITS.get(kind, kind)):
            raise InputError(f"{prefix}{key} is {value!r}. Give a value of type {kind.__name__}.")


def _check_value(key: str, value: Any) -> None:
    name = key.rpartition(".")[2]
    if name in _CHOICES:
        check_choice(key, value, _CHOICES[name])
    elif isinstance(value, int | float):
        for wanted, (holds, names) in _RANGES.items():
            if name in names.split() and not holds(value):
                raise InputError(f"{key} is {value}. Give a value that is {wanted}.")
        if not 0 <= value < math.inf:
            raise InputError(f"{key} is {value}. Give a finite value that is at least 0.")
