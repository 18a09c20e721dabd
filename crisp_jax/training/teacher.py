"""A teacher for on-policy distillation: a model that rates each token of a policy's rollout."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
from jaxtyping import Array, Float

from crisp_jax.data.packing import Packer
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.memory import row_tokens
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Microbatch
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.rollout import EncodedPrompt, Rollout
from crisp_jax.sampling.sizes import round_up
from crisp_jax.training.packed_batch import PackedBatch, load_of


class Teacher:
    """Gives the log-probabilities that `grpo_loss` takes as `teacher`.

    It may read other prompts than the policy did, such as ones that give away the norm. Each is
    computed once for all of its responses.

    Args:
        model: a language model with the policy's vocabulary, such as `policy.as_reference()`.
        max_prompt_length: the most tokens of those prompts. By default it follows them.
        reserved_bytes: what other models hold on each chip.
    """

    def __init__(
        self, model: Model, *, max_prompt_length: int = 0, reserved_bytes: int = 0
    ) -> None:
        if model.labels:
            raise ValueError("A teacher must be a language model, and this is a classifier.")
        self.model, self.max_prompt_length = model, max_prompt_length
        self.reserved_bytes = reserved_bytes

    def log_probs(
        self, rollout: Rollout, prompts: Sequence[EncodedPrompt] | None = None
    ) -> Float[Array, "B G R"]:
        """Returns each token's log-probability at the rollout's temperature, and 0 for padding.

        Args:
            rollout: from the policy.
            prompts: what the teacher reads, one for each group. By default, the rollout's own.
        """
        shown, runtime = self._shown(rollout, prompts), self.model.runtime
        found = runtime.zeros_like(_shape_of(rollout))
        for batch in PackedBatch.of_rollout(shown, self.packer(shown)).on_devices():
            found = _write_log_probs(found, self.model.decoder, batch, runtime)
        return found

    def programs(self, like: Rollout) -> Iterator[Program]:
        """Yields the programs that `log_probs` may run on such a rollout."""
        shown = self._shown(like, None)
        for batch in PackedBatch.of_shapes(shown, self.packer(shown)).microbatches:
            args = _shape_of(like), self.model.decoder, batch, self.model.runtime
            yield Program(_write_log_probs, args, {})

    def packer(self, like: Rollout) -> Packer:
        """Returns the lengths of row that it uses for such a rollout."""
        decoder, runtime = self.model.decoder, self.model.runtime
        fits = row_tokens(decoder, self.reserved_bytes + bytes_per_chip(decoder), runtime)
        return Packer.for_load(load_of(self._shown(like, None)), fits, runtime)

    def _shown(self, rollout: Rollout, prompts: Sequence[EncodedPrompt] | None) -> Rollout:
        prompts = rollout.prompts if prompts is None else prompts
        if len(prompts) != len(rollout.prompts):
            raise ValueError(
                f"There are {len(rollout.prompts)} groups, but {len(prompts)} prompts."
            )
        longest = max((len(prompt.ids) for prompt in prompts), default=1)
        bound = max(self.max_prompt_length, rollout.max_prompt_length)
        bound = bound if longest <= bound else round_up(longest)
        return dataclasses.replace(rollout, prompts=prompts, max_prompt_length=bound)


def _shape_of(rollout: Rollout) -> jax.ShapeDtypeStruct:
    return rollout.runtime.abstract("float32", rollout.completions.sampled.shape)


@jax.jit(static_argnums=3, donate_argnums=0)
def _write_log_probs(into: Array, decoder: Decoder, batch: Microbatch, runtime: Runtime) -> Array:
    log_probs = batch.with_response_ids().log_probs(Model(decoder, runtime))
    return runtime.constrain(batch.pack.write_tokens(into, log_probs))
