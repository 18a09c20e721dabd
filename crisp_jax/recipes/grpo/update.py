"""GRPO's updates on one scored rollout."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from crisp_jax.config.training import GrpoConfig
from crisp_jax.data.packing import blank_groups
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.model import Model
from crisp_jax.objectives.grpo import GrpoOptions, grpo_loss
from crisp_jax.objectives.trimming import trim_rollout
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.recipes.grpo.distillation import Teaching
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.statistics.metrics import Metrics
from crisp_jax.training.teacher import Teacher
from crisp_jax.training.trainer import Trainer

_IMPORTANCE_CAP = 2.0  # The default where the sampler's weights differ from the trainer's.


class PolicyUpdate:
    """Makes `grpo.updates_per_rollout` passes over a rollout, in minibatches of its groups.

    Attributes:
        reference: the starting policy, if there is a KL term or it is the teacher.
        teacher: with `teaching`, what rates the rollout's tokens.
        minibatches: the updates in one pass. Each takes every n-th group.
        resident_bytes: what the trainer, the reference and the teacher keep on each chip.
    """

    def __init__(
        self, grpo: GrpoConfig, trainer: Trainer, teaching: Teaching | None = None
    ) -> None:
        self.trainer, self._grpo, self._teaching = trainer, grpo, teaching
        in_int8 = "reference" in grpo.int8
        self.reference = trainer.model.as_reference(int8=in_int8) if grpo.needs_reference else None
        self.minibatches = max(grpo.batch_size // (grpo.minibatch_size or grpo.batch_size), 1)
        copied = self.reference.params if self.reference else {}
        self.resident_bytes = trainer.resident_bytes + bytes_per_chip(copied)
        self.teacher: Teacher | None = None
        if teaching and (model := teaching.model or self.reference):
            self.teacher = Teacher(model, max_prompt_length=teaching.longest_prompt)
            self.resident_bytes += bytes_per_chip(model.decoder) if teaching.model else 0
        default_cap = _IMPORTANCE_CAP if grpo.max_staleness or "sampler" in grpo.int8 else 0.0
        options = GrpoOptions(
            objective=grpo.objective,
            clip_low=grpo.clip_low,
            clip_high=grpo.clip_high,
            normalisation=grpo.normalisation,
            importance_cap=grpo.importance_cap or default_cap,
        )
        weights = {"kl_weight": grpo.kl_weight, "entropy_weight": grpo.entropy_weight}
        weights["distill_weight"] = grpo.distill_weight
        nonzero = {name: weight for name, weight in weights.items() if weight}
        self._has_only_advantages = not nonzero
        self._loss_arguments: dict[str, Any] = {"options": options}
        self._loss_arguments |= trainer.runtime.replicate(nonzero)

    def __call__(self, rollout: Rollout, advantages: Array, counted: Array) -> Metrics:
        """Updates the policy. Responses that are not `counted` have no loss."""
        has_loss = counted & rollout.completions.ended if self._grpo.mask_cut_off else counted
        prepared, metrics = [], Metrics()
        for own, own_advantages, own_has_loss in self._minibatches(rollout, advantages, has_loss):
            trimmed, copies = trim_rollout(
                own,
                own_advantages,
                has_loss=own_has_loss,
                first_turns=self._grpo.trained_turns if own.transcripts is not None else 0,
                skip_zero_advantages=self._has_only_advantages,
            )
            batch = self.trainer.pack(trimmed).with_log_probs(**self.fixed_models())
            metrics += Metrics(flops=batch.log_prob_flops)
            arguments = {"copies": copies, **self._loss_arguments}
            if self.teacher and self._teaching:
                prompts = list(map(self._teaching.show, trimmed.prompts))
                arguments["teacher"] = self.teacher.log_probs(trimmed, prompts)
                groups = blank_groups(
                    [list(p.ids) for p in prompts], trimmed.lengths[: len(prompts)]
                )
                metrics += Metrics(flops=pass_flops(self.teacher.model.decoder, groups))
            prepared.append((batch, own_advantages, arguments))

        for batch, own_advantages, arguments in prepared * self._grpo.updates_per_rollout:
            metrics += self.trainer.step(grpo_loss, batch, own_advantages, **arguments)
        return metrics

    def programs(self, minibatch: Rollout) -> Iterator[Program]:
        """Yields the programs of an update on a rollout with that many groups."""
        shapes = self.trainer.pack_shapes(minibatch).with_log_probs(**self.fixed_models())
        each = self.trainer.runtime.abstract("float32", minibatch.lengths.shape)
        arguments = {"copies": each, **self._loss_arguments}
        if self.teacher:
            yield from self.teacher.programs(minibatch)
            arguments["teacher"] = each.update(shape=minibatch.completions.sampled.shape)
        yield from self.trainer.programs(grpo_loss, shapes, each, **arguments)

    def fixed_models(self) -> dict[str, Model]:
        """Returns the models whose log-probabilities are computed before the first update."""
        models = {"reference": self.reference} if self.reference and self._grpo.kl_weight else {}
        if self.minibatches * self._grpo.updates_per_rollout > 1:
            models["old"] = self.trainer.model
        return models

    def _minibatches(
        self, rollout: Rollout, advantages: Array, has_loss: Array
    ) -> Iterator[tuple[Rollout, Array, Array]]:
        if self.minibatches == 1:
            yield rollout, advantages, has_loss
            return
        runtime = self.trainer.runtime
        for first in range(self.minibatches):
            groups = np.arange(first, len(advantages), self.minibatches)
            own = _take_groups((advantages, has_loss), runtime.replicate(groups), runtime)
            yield rollout.take(groups), own[0], own[1]


@jax.jit(static_argnums=2)
def _take_groups(arrays: Any, groups: Int[Array, " B"], runtime: Runtime) -> Any:
    return jax.tree.map(lambda x: runtime.constrain(x[groups]), arrays)
