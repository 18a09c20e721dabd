"""Batches whose requests are in the sampler, and the loop that takes them to their end."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import numpy as np

from crisp_jax.sampling import episodes
from crisp_jax.sampling.batch import PromptBatch
from crisp_jax.sampling.batching import Batcher
from crisp_jax.sampling.dialogues import Dialogues
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.open_environment import OpenEnvironment
from crisp_jax.sampling.requests import ResponseId
from crisp_jax.sampling.rollout import EncodedPrompt


class QueuedBatch:
    """A batch with its requests' `ids`. If it has an environment, it has transcripts too."""

    def __init__(self, batch: PromptBatch, ids: list[int]) -> None:
        self.batch, self.ids = batch, ids
        self.transcripts: episodes.Transcripts | None = None
        self.dialogues: Dialogues | None = None

    def open_dialogues(
        self,
        prompts: Sequence[EncodedPrompt],
        positions: np.ndarray,
        format: Format | None,
        stack: contextlib.ExitStack,
    ) -> None:
        """Starts the batch's episodes, if it has an environment. They last until `stack` closes."""
        batch, environment = self.batch, self.batch.environment
        if environment is None:
            return
        if format is None:
            raise ValueError("This model has no tokenizer, so it can't take an environment.")
        if not isinstance(environment, OpenEnvironment):
            environment = stack.enter_context(OpenEnvironment(environment))
        self.transcripts = episodes.start_transcripts(
            prompts, positions, batch.params.n, batch.begun
        )
        by_response = episodes.by_response(self.ids, self.transcripts)
        self.dialogues = Dialogues(environment, format, batch.max_turns, by_response)
        stack.callback(self.dialogues.set_aside)

    def restore_begun(self, batcher: Batcher) -> None:
        """Gives the first requests the responses of the batch's begun groups, if it has any."""
        begun = self.batch.begun
        if begun is None or not begun.prompts:
            return
        count = len(begun.prompts)
        if self.transcripts is None:
            ended = jax.device_get(begun.completions.ended)[:count]
            paused = np.zeros_like(ended)
        else:
            ended, paused = episodes.stopped_and_paused(self.transcripts[:count])
        batcher.go_on_from(self.ids[:count], begun.completions, ended, paused)

    def is_over(self, unfinished: set[int]) -> bool:
        finished = np.array([request not in unfinished for request in self.ids], bool)
        return bool(finished.all() or (self.batch.until and self.batch.until(finished)))


def run_batches(
    queued: Sequence[QueuedBatch],
    batcher: Batcher,
    *,
    advance: Callable[..., bool],
    reply: Callable[[ResponseId, Sequence[int]], bool],
) -> None:
    """Takes steps until each batch has finished, or its `until` says that enough of it has.

    Args:
        queued: the batches.
        batcher: holds their requests.
        advance: takes a step, and returns whether there was anything to decode.
        reply: is `Sampler.reply`.
    """
    talks = [own.dialogues for own in queued if own.dialogues is not None]
    stop_early = bool(talks) or any(own.batch.until for own in queued)
    has_decoded = True
    while True:
        awaited = next((own for own in talks if own.awaits_replies and not has_decoded), None)
        for dialogues in talks:
            episodes.exchange(batcher, dialogues, reply, wait=dialogues is awaited)
        unfinished = batcher.requests.unfinished()
        if all(own.is_over(unfinished) for own in queued):
            return
        has_decoded = advance(stop_early=stop_early)
        if not has_decoded and not any(own.awaits_replies for own in talks):
            raise RuntimeError(
                "The sampler is full of requests that wait for replies. Answer or cancel them."
            )
