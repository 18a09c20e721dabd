"""One GRPO step. The host reads lengths, to plan the work; ids and rewards stay on the devices."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from crisp_jax.config.training import GrpoConfig, PolicyConfig
from crisp_jax.data.grouping import Example
from crisp_jax.data.packing import blank_groups, real_tokens
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.model import Model
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.recipes.grpo.carry_over import CarriedGroups, GroupsInFlight
from crisp_jax.recipes.grpo.cohort import Cohort
from crisp_jax.recipes.grpo.distillation import Teaching
from crisp_jax.recipes.grpo.dynamic_sampling import groups_with_signal, refill_positions, refilled
from crisp_jax.recipes.grpo.rewards import RewardMix, ScoredRollout
from crisp_jax.recipes.grpo.schedule import Schedule
from crisp_jax.recipes.grpo.update import PolicyUpdate
from crisp_jax.sampling.automaton import TokenRules
from crisp_jax.sampling.batch import PromptBatch
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.open_environment import OpenEnvironment
from crisp_jax.sampling.rollout import Completions, EncodedPrompt, Rollout, SamplingParams
from crisp_jax.statistics.metrics import Mean, Metrics
from crisp_jax.training.optimizers import make_trainer
from crisp_jax.workdir.lineage import Branch


class GrpoStep:
    """A policy with its sampler, its reward and its trainer. A run and a plan build the same one.

    Args:
        grpo, policy: their blocks of the config.
        model: the policy, which is updated in place.
        reward: the scorers and the other terms.
        prompt_at: returns the training prompt at a position of their endless, shuffled stream.
        longest_prompt: the tokens of the longest prompt, held-out ones included.
        output_format: how the policy writes; or, for a model with no tokenizer, its token rules.
        seed: with a group's position, it decides that group's random numbers.
        environment: if given, each response is an episode in it.
        branch: the point of another run that this one goes on from.
        cohort: the runs that share this one's sampler. By default it is alone.
        teaching: the teacher, for a `grpo.distill_weight`.
    """

    def __init__(
        self,
        grpo: GrpoConfig,
        policy: PolicyConfig,
        model: Model,
        reward: RewardMix,
        prompt_at: Callable[[int], EncodedPrompt],
        *,
        longest_prompt: int,
        output_format: Format | TokenRules,
        seed: int = 0,
        environment: OpenEnvironment | None = None,
        branch: Branch | None = None,
        cohort: Cohort | None = None,
        teaching: Teaching | None = None,
    ) -> None:
        self.grpo, self.reward, self.seed = grpo, reward, seed
        self.schedule = Schedule(grpo, branch)
        self.cohort = cohort = cohort or Cohort([grpo])
        self._prompt_at, self._environment = prompt_at, environment
        self.trainer = make_trainer(model, grpo)
        self.update = PolicyUpdate(grpo, self.trainer, teaching)
        self.params = SamplingParams(
            n=grpo.group_size,
            max_tokens=policy.max_response_length,
            temperature=grpo.temperature,
            top_k=grpo.top_k,
            top_p=grpo.top_p,
            rationale_budget=policy.rationale_budget,
            constrain=policy.constrain,
        )

        # Each part sizes its rows or its cache to fit beside what the others keep on a chip.
        shape = cohort.groups_in_flight, cohort.group_size, policy.max_response_length
        rollouts = Completions.of(model.runtime.abstract, *shape)
        of_each_run = bytes_per_chip((self.trainer.params, self.trainer.opt_state))
        scorers = reward.scorers.values()
        self.resident_bytes = self.update.resident_bytes + bytes_per_chip(rollouts)
        self.resident_bytes += (len(cohort.members) - 1) * of_each_run
        self.resident_bytes += sum(scorer.resident_bytes for scorer in scorers)
        self.trainer.reserved_bytes = self.resident_bytes - self.trainer.resident_bytes
        for scorer in scorers:
            scorer.reserved_bytes = self.resident_bytes - scorer.resident_bytes
        if teacher := self.update.teacher:
            teacher.reserved_bytes = self.resident_bytes - bytes_per_chip(teacher.model.decoder)
        self.sampler = cohort.sampler(
            model,
            format=output_format if isinstance(output_format, Format) else None,
            rules=output_format if isinstance(output_format, TokenRules) else None,
            max_prompt_length=longest_prompt,
            max_tokens=policy.max_response_length,
            multi_turn=bool(grpo.environment),
            reserved_bytes=self.resident_bytes,
        )
        self.carried: CarriedGroups | None = None
        if grpo.max_staleness:
            first = np.arange(grpo.batch_size)
            self.carried = CarriedGroups(self.empty_rollout(first), first, np.zeros_like(first))

    def __call__(self, step: int, progress: float = 0.0) -> tuple[ScoredRollout, Metrics]:
        """Samples a batch, scores it and updates the policy. Returns the batch, and the metrics.

        Args:
            step: the number of steps taken so far.
            progress: the share of the run that is done, for weights that follow a schedule.
        """
        rollout, carried, metrics = self.next_groups(step)
        batch, reward_metrics = self.reward(rollout, progress=progress)
        metrics += reward_metrics
        if self.grpo.dynamic_sampling:
            batch, refill_metrics = self._refill(batch, step, progress)
            metrics += refill_metrics
        metrics += self.update(batch.rollout, batch.rewards.advantages, batch.rewards.counted)
        self.carried = carried  # Only now, so that a step that fails has changed nothing.
        return batch, metrics + Metrics(responses=self.schedule.responses_after(step + 1))

    def sample(
        self,
        prompts: Sequence[EncodedPrompt],
        positions: np.ndarray,
        *,
        weights: Model | None = None,
        seed: int | None = None,
        **more: Any,
    ) -> Rollout:
        """Returns a group for each prompt, from the policy as it is now, or from other `weights`.

        `more` has further fields of the `PromptBatch`.
        """
        batch = PromptBatch(
            prompts,
            self.params,
            seed=self.seed if seed is None else seed,
            positions=positions,
            environment=self._environment,
            max_turns=self.grpo.turns,
            **more,
        )
        return self.cohort.sample((weights or self.trainer.model).params, batch)

    def next_groups(self, step: int) -> tuple[Rollout, CarriedGroups | None, Metrics]:
        """Returns a batch of finished groups, those that are left unfinished, and the metrics."""
        if self.carried is None:
            positions = self.schedule.prompts_after(step) + np.arange(self.grpo.batch_size)
            rollout = self.sample(self._prompts(positions), positions)
            return rollout, None, rollout.metrics + self._sampling_cost(rollout)
        flight = GroupsInFlight(self.carried, step, self.grpo.max_staleness)
        both = self.sample(
            self._prompts(flight.fresh_positions),
            flight.positions,
            begun=self.carried.rollout,
            until=flight.is_enough,
        )
        rollout, ages, carried = flight.split(both)
        staleness = Metrics({"staleness": Mean(ages.sum(), len(ages))})
        return rollout, carried, both.metrics + self._sampling_cost(rollout) + staleness

    def empty_rollout(self, positions: np.ndarray) -> Rollout:
        """Returns a rollout of the prompts at these positions, with no token yet."""
        return self.sampler.empty_rollout(self._prompts(positions), self.params)

    def shapes(self, groups: int = 0) -> Rollout:
        """Returns an empty rollout with the shapes of a batch, or of that many groups."""
        prompts = [EncodedPrompt(Example("", ""), [0])] * (groups or self.grpo.batch_size)
        rollout = self.sampler.empty_rollout(prompts, self.params)
        return dataclasses.replace(rollout, transcripts=[]) if self.grpo.environment else rollout

    def programs(self) -> dict[str, Iterator[Program]]:
        """Returns the large programs of each part of a step."""
        batch, scorers = self.shapes(), self.reward.scorers.values()
        minibatch = self.shapes(self.grpo.batch_size // self.update.minibatches)
        carried = self.grpo.batch_size if self.grpo.max_staleness else 0
        return {
            "rollout": self.sampler.programs(begun_groups=carried),
            "reward": (program for scorer in scorers for program in scorer.programs(batch)),
            "update": self.update.programs(minibatch),
        }

    def _refill(
        self, batch: ScoredRollout, step: int, progress: float
    ) -> tuple[ScoredRollout, Metrics]:
        metrics = Metrics(refills=0)
        for positions in refill_positions(step, self.grpo.batch_size, self.grpo.max_refills):
            if groups_with_signal(batch).all():
                break
            rollout = self.sample(self._prompts(positions), positions)
            more, reward_metrics = self.reward(rollout, progress=progress)
            batch = refilled(batch, more, self.reward.options)
            metrics += rollout.metrics + self._sampling_cost(rollout)
            metrics += reward_metrics + Metrics(refills=1)
        unfilled = Mean((~groups_with_signal(batch)).sum(), self.grpo.batch_size)
        return batch, metrics + Metrics({"unfilled_share": unfilled})

    def _prompts(self, positions: np.ndarray) -> list[EncodedPrompt]:
        return [self._prompt_at(position) for position in positions.tolist()]

    def _sampling_cost(self, rollout: Rollout) -> Metrics:
        groups = blank_groups([list(prompt.ids) for prompt in rollout.prompts], rollout.lengths)
        return Metrics(
            {"length": Mean(rollout.lengths.sum(), rollout.lengths.size)},
            tokens=real_tokens(groups),
            flops=pass_flops(self.trainer.model.decoder, groups),
        )
