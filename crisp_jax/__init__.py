"""CRISP in JAX: reward model, calibration, Norm Grounding Supervisor and GRPO.

The names in `__all__` are the public API, which docs/api.md describes. Each loads on first use,
so this import is quick. The modules at this level join the packages into whole commands, or hold
what all of them share: the config, the workdir and small stored files.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "default_config": "crisp_jax.config",
    "load_config": "crisp_configs",
    "run_pipeline": "crisp_jax.pipeline",
    "run_sweep": "crisp_jax.sweep",
    "train_reward_model": "crisp_jax.training.bradley_terry",
    "calibrate_reward_model": "crisp_jax.training.calibrate",
    "train_ngs": "crisp_jax.training.ngs",
    "train_sft": "crisp_jax.training.sft",
    "train_dpo": "crisp_jax.training.dpo",
    "train_grpo": "crisp_jax.training.grpo.trainer",
    "RewardFunction": "crisp_jax.training.grpo.programs",
    "Example": "crisp_jax.data.examples",
    "Output": "crisp_jax.sampling.format",
    "read_metrics": "crisp_jax.metrics",
    "plan_run": "crisp_jax.planning.plan",
    "Plan": "crisp_jax.planning.plan",
    "evaluate": "crisp_jax.evals",
    "write_report": "crisp_jax.evals",
    "Scorer": "crisp_jax.rewards.scorer",
    "grounding_prompt": "crisp_jax.rewards.grounding",
    "Generator": "crisp_jax.sampling.generator",
    "score_file": "crisp_jax.inference",
    "generate_file": "crisp_jax.inference",
    "export_model": "crisp_jax.export",
    "start_hosts": "crisp_jax.parallel.hosts",
    "Preempted": "crisp_jax.parallel.hosts",
    "InputError": "data_gen.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
