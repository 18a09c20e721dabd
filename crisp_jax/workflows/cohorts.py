"""Decides which of a sweep's trials train together, sharing their frozen models and a sampler."""

import json
import math
from collections.abc import Sequence
from typing import TypeVar

from ml_collections import ConfigDict

from crisp_jax.config.training import GrpoConfig
from crisp_jax.data import planted
from crisp_jax.workflows.settings import Settings
from crisp_jax.workflows.trials import TrialSetup
from data_gen.common.settings import checked

T = TypeVar("T")
# Every decoded token goes through all the adapters, so past these sharing gains little.
_MOST_TRIALS, _MOST_RANKS = 32, 1024
_SHARED_BLOCKS = "init_from", "data", "planted", "mesh", "runtime", "policy"
_SHARED_KEYS = {"lora_rank", "lora_alpha", "lora_experts", "train_layers", "int8", "environment"}
_SHARED_KEYS |= {"reward_model", "ngs_model", "teacher"}


def grpo_of(config: ConfigDict) -> GrpoConfig:
    return checked(GrpoConfig, config.grpo.to_dict(), "grpo")


def cohort_key(setup: TrialSetup) -> str:
    """Returns a key that is the same for trials that can train together.

    With carry-over a trial trains alone, since its results would depend on its neighbours.
    """
    config, grpo = setup.config, grpo_of(setup.config)
    if not grpo.lora_rank or grpo.max_staleness or config.logging.profile_steps:
        return setup.trial.name
    if [stage.name for stage in Settings(config).stages if stage.trains] != ["grpo"]:
        return setup.trial.name
    values, is_warmed = config.to_dict(), {"sft", "dpo"} & set(setup.shared.stages)
    parts = [
        setup.shared_name,
        {block: values[block] for block in _SHARED_BLOCKS},
        grpo.model_dump(include=_SHARED_KEYS),
        sorted((t.kind, t.source) for t in grpo.terms if t.kind in ("rm", "ngs", "model")),
        config.seed if config.policy.model == planted.NAME and not is_warmed else None,
    ]
    return json.dumps(parts, sort_keys=True)


def most_together(sweep: ConfigDict, grpo: GrpoConfig) -> int:
    """Returns the most such trials that the `sweep` block lets train together, memory aside."""
    by_rank = _MOST_RANKS // max(grpo.lora_rank, 1)
    return sweep.get("together", 0) or max(min(_MOST_TRIALS, by_rank), 1)


def first_share(items: Sequence[T], most: int) -> Sequence[T]:
    """Returns the first of the fewest, most even shares that have no more than `most` items."""
    return items[: math.ceil(len(items) / math.ceil(len(items) / most))]
