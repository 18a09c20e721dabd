"""The keys of `eval` that all evaluations share. Each one's own are in its module."""

from typing import Literal

from pydantic import Field

from crisp_jax.config.block import Amount, Block, Count, Size


class EvalConfig(Block, frozen=True):
    protocol: Literal["ours", "paper"] = "ours"  # Whose judge, sampling and rule for the invalid.
    names: tuple[str, ...] = ()  # The evaluations to run. Empty is all that have what they need.
    models: tuple[str, ...] = ()  # Those that answer. Empty is this workdir's policy and its start.
    reward_models: tuple[str, ...] = ()  # Those that score. Empty is this workdir's.
    checkpoints: bool = False  # Also test each snapshot that checkpoint.snapshot_every kept.
    limit: Count = 0  # The most questions in one evaluation, drawn by the seed.
    temperature: Amount = 0.7  # Of answers, where a benchmark sets none.
    top_p: float = Field(default=1.0, gt=0, le=1)  # Likewise.
    max_tokens: Count = 0  # Of one output. 0 is the policy's, or the role's.
    resamples: int = Field(default=2000, ge=100, le=100_000)  # Of each bootstrap interval.
    loaded_models: Size = 2  # The most local models in device memory at once.
