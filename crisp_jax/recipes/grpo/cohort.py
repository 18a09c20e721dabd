"""GRPO runs that train together, with one frozen policy, one copy of each scorer and one sampler.

Each run keeps its own adapters, optimiser and rewards. A run that is alone is a cohort of one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from crisp_jax.config.training import GrpoConfig
from crisp_jax.models.decoder import Weights
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model, load_model
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.recipes.start import load_for_training
from crisp_jax.sampling.batch import PromptBatch
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.training.context import RunContext
from crisp_jax.training.lockstep import Lockstep
from data_gen.common.errors import InputError


class _Request(NamedTuple):
    sampler: Sampler
    params: Weights
    batch: PromptBatch


class Cohort:
    """What some runs share. They must agree in all that `workflows.cohorts.cohort_key` lists.

    Args:
        members: each run's `grpo` block.

    Attributes:
        lockstep: runs the members in turns.
    """

    def __init__(self, members: Sequence[GrpoConfig]) -> None:
        self.members = members
        self.lockstep = Lockstep(_sample_all, size=lambda own: own.metrics["drawn_tokens"])
        self._scorers: dict[tuple[str, str], Model] = {}
        self._policy: Model | None = None
        self._sampler: Sampler | None = None

    @property
    def groups_in_flight(self) -> int:
        """The most groups that are sampled at once. With carry-over, a run has two batches."""
        return sum(own.batch_size * (2 if own.max_staleness else 1) for own in self.members)

    @property
    def group_size(self) -> int:
        """The largest."""
        return max(own.group_size for own in self.members)

    def scorer(self, folder: ModelFolder, runtime: Runtime) -> Model:
        """Returns a frozen classifier or teacher, which is loaded for the first run that asks."""
        key = folder.files.fingerprint(), folder.fingerprint
        if key not in self._scorers:
            model = load_model(folder, trainable=False, runtime=runtime)
            self._scorers[key] = model.in_int8() if "scorers" in self.members[0].int8 else model
        return self._scorers[key]

    def starting_policy(self, start: ModelFolder, grpo: GrpoConfig, run: RunContext) -> Model:
        """Returns a run's policy before training. With LoRA, the frozen weights load only once."""
        if not grpo.lora_rank:
            return load_for_training(start, grpo, run)
        self._policy = self._policy or load_for_training(start, grpo, run)
        if self._policy.folder.files.fingerprint() != start.files.fingerprint():
            raise InputError(
                f"{start.name} and {self._policy.folder.name} differ, so trials that start from "
                "them can't train together. Set --config.sweep.together=1."
            )
        return self._policy.with_new_adapters(run.shared.seed)

    def sampler(self, model: Model, **options: Any) -> Sampler:
        """Returns the sampler, asleep. It is made, with these options, for the first run."""
        if self._sampler is None:
            self._sampler = Sampler(
                model,
                max_prompts=self.groups_in_flight,
                group_size=self.group_size,
                adapters=len(self.members),
                int8="sampler" in self.members[0].int8,
                **options,
            )
            self._sampler.sleep()
        return self._sampler

    def sample(self, params: Weights, batch: PromptBatch) -> Rollout:
        """Returns a rollout under these weights, once every other run has asked for one too."""
        assert self._sampler is not None
        return self.lockstep.ask(_Request(self._sampler, params, batch))


def _sample_all(requests: Sequence[_Request]) -> list[Rollout]:
    """The sampler's memory is freed afterwards, for the scorers and the updates."""
    sampler = requests[0].sampler
    batches = [dataclasses.replace(own.batch, adapter=i) for i, own in enumerate(requests)]
    sampler.update_weights(*(own.params for own in requests))
    try:
        return sampler.sample_together(batches)
    finally:
        sampler.sleep()
