"""The `eval` and `llm` blocks of a config. Each evaluation's own keys are in its module."""

from typing import Any

from pydantic import BaseModel, Field

from crisp_jax.evals.registry import evaluations
from data_gen.llm import llm_config


class Options(BaseModel, allow_inf_nan=False):
    """The keys of `eval` that all evaluations share."""

    names: tuple[str, ...] = ()  # The evaluations to run. Empty is all that have what they need.
    # Each model is [LABEL=]NAME, and NAME is base, policy, sft, dpo, STAGE@STEP, a folder, a hub
    # name or api:MODEL. The first of a list is what the others are compared with.
    models: tuple[str, ...] = ()  # Those that answer. Empty is this workdir's policy and its start.
    reward_models: tuple[str, ...] = ()  # Those that score. Empty is this workdir's.
    checkpoints: bool = False  # Also test each snapshot that checkpoint.snapshot_every kept.
    limit: int = Field(default=0, ge=0)  # The most questions in one evaluation, drawn by the seed.
    temperature: float = Field(default=0.7, ge=0)  # Of answers, where a benchmark sets none.
    top_p: float = Field(default=1.0, gt=0, le=1)  # Likewise.
    max_tokens: int = Field(default=0, ge=0)  # Of one output. 0 is the policy's, or the role's.
    resamples: int = Field(default=2000, ge=100, le=100_000)  # Of each bootstrap interval.
    loaded_models: int = Field(default=2, ge=1)  # The most local models in device memory at once.


def eval_defaults() -> dict[str, Any]:
    """New `eval` and `llm` blocks with every key. `data_gen.llm.config` explains those of `llm`."""
    block = Options().model_dump()
    roles: dict[str, Any] = {
        "subject": {},  # The endpoint of each api:MODEL under test.
        "judge": {"temperature": 0.0},  # Scores answers. With no model, nothing is judged.
    }
    for name, evaluation in evaluations().items():
        roles |= evaluation.roles
        if evaluation.options:
            block[name] = evaluation.options().model_dump()
    return {"eval": block, "llm": llm_config(roles)}
