"""Answers OpenAI's chat completions with a policy, whole or in chunks."""

import asyncio
import contextlib
import functools
import secrets
import sys
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from crisp_jax.data.grouping import Example
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import load_model
from crisp_jax.parallel.programs import compile_ahead
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.prompts import stored_format
from crisp_jax.sampling.rollout import EncodedPrompt, SamplingParams
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.sampling.thinking import can_think, thinks_unasked
from crisp_jax.serving.cultures import CultureTeller
from crisp_jax.serving.engine import Engine, Job
from crisp_jax.serving.grammar import Grammars
from crisp_jax.serving.protocol import ChatRequest, check_length
from crisp_jax.serving.reply import Delta, Reply, ReplyRules
from data_gen.common.errors import InputError


class ChatService:
    """A policy, loaded and compiled. One that was trained here is asked as it was in training.

    Args:
        folder: the model's.
        runtime: its `slots` are those of each replica.
        context: the most tokens of a prompt and its response.
        culture: for requests that name none.
    """

    def __init__(
        self, folder: ModelFolder, runtime: Runtime, *, context: int, culture: str = ""
    ) -> None:
        self.folder, self.context, self._cultures = folder, context, CultureTeller(folder, culture)
        self._trained = stored_format(folder) if "format" in folder.notes else None
        self._format = functools.cache(functools.partial(Format, folder.chat))
        self._grammars = functools.cache(functools.partial(Grammars, folder))
        self._can_think, self._thinks_unasked = can_think(folder.chat), thinks_unasked(folder.chat)
        _ = folder.chat.spellings  # From here on, one thread alone uses the tokenizer.
        self._preparing = ThreadPoolExecutor(1, "prompts")
        model = load_model(folder, trainable=False, runtime=runtime)
        sampler = Sampler(model, max_prompt_length=context, max_tokens=context)
        slots = runtime.slots * sampler.decoding.batch_shards
        sampler.resize(
            max_prompt_length=context, max_tokens=context, max_prompts=slots, group_size=1
        )
        compile_ahead(sampler.programs(streaming=True))
        request = sampler.add(EncodedPrompt(Example("", ""), [0, 0]), SamplingParams(max_tokens=1))
        sampler.stream()  # This makes the cache, so that a lack of memory shows at the start.
        sampler.cancel(request)
        self.engine = Engine(sampler, slots)

    def close(self) -> None:
        self.engine.close()
        self._preparing.shutdown()

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        """Returns the whole completion. Cancelling the call frees its slots."""
        job, queue = await self._job(request)
        deltas = [delta async for delta in self._deltas(job, queue)]
        choices = []
        for number in range(request.n):
            own = [delta for delta in deltas if delta.number == number]
            choices.append(_choice(own, "message", request, is_first=True))
        usage = _usage(job, sum(delta.tokens for delta in deltas))
        return _envelope(request, "chat.completion") | {"choices": choices, "usage": usage}

    async def stream(self, request: ChatRequest) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the completion's chunks. Closing the generator frees its slots."""
        job, queue = await self._job(request)
        envelope, begun, tokens = _envelope(request, "chat.completion.chunk"), set(), 0
        async with contextlib.aclosing(self._deltas(job, queue)) as deltas:
            async for delta in deltas:
                choice = _choice([delta], "delta", request, is_first=delta.number not in begun)
                begun.add(delta.number)
                tokens += delta.tokens
                yield envelope | {"choices": [choice]}
        if request.stream_options.include_usage:
            yield envelope | {"choices": [], "usage": _usage(job, tokens)}

    async def _job(self, request: ChatRequest) -> tuple[Job, asyncio.Queue]:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Delta | Exception]()

        def emit(item: Delta | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, item)

        return await loop.run_in_executor(self._preparing, self._prepare, request, emit), queue

    async def _deltas(self, job: Job, queue: asyncio.Queue) -> AsyncGenerator[Delta, None]:
        self.engine.submit(job)
        try:
            unfinished = job.params.n
            while unfinished:
                if isinstance(item := await queue.get(), Exception):
                    raise item
                unfinished -= bool(item.finish_reason)
                yield item
        finally:
            job.is_over = True

    def _prepare(self, request: ChatRequest, emit: Callable[[Delta | Exception], None]) -> Job:
        self._check(request)
        folder, schema, format = self.folder, request.wanted_schema, self._format_for(request)
        notes = folder.notes if format is self._trained else {}
        turns = [message.turn for message in request.messages]
        prompt = self._cultures.told(turns, request.culture)
        ids = format.encode_prompt(prompt, sys.maxsize).prompt
        asked = request.max_completion_tokens or request.max_tokens
        check_length(len(ids) + (asked or 1), self.context, "The prompt and max_tokens")
        room = self.context - len(ids)
        params = SamplingParams(
            n=request.n,
            max_tokens=asked or min(notes.get("max_response_length", room), room),
            # The sampler would overflow on a temperature that float32 can't tell from 0.
            temperature=request.temperature if request.temperature > 1e-5 else 0,
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            repetition_penalty=request.repetition_penalty,
            rationale_budget=notes.get("rationale_budget", 0),
            constrain=notes.get("constrain", False),
        )
        rules = ReplyRules(
            format,
            end_ids=folder.end_ids,
            max_tokens=params.max_tokens,
            stops=[request.stop] if isinstance(request.stop, str) else request.stop,
            grammar=None if schema is None else self._grammars().compile(schema),
            top_log_probs=request.top_logprobs if request.logprobs else None,
        )
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        key = np.array(divmod(seed, 2**32), np.uint32)  # As `jax.random.key(seed)` has it.
        replies = [Reply(number, rules) for number in range(request.n)]
        encoded = EncodedPrompt(Example(prompt, ""), ids)
        return Job(encoded, params, key, replies, request.logprobs, emit)

    def _check(self, request: ChatRequest) -> None:
        if request.n > self.engine.slots:
            raise InputError(f"n is {request.n}, and the server has {self.engine.slots} slots.")
        if request.messages[-1].role != "user":
            raise InputError("The last message must be the user's.")
        if request.top_logprobs and not request.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise InputError("max_tokens and max_completion_tokens differ. Give one.")

    def _format_for(self, request: ChatRequest) -> Format:
        """A schema, or thinking turned off or on, sets aside the format of the model's training."""
        wanted = request.wants_thinking
        if wanted and not self._can_think:
            raise InputError("This model's chat template has no thinking to turn on.")
        trained = self._trained if request.wanted_schema is None else None
        if trained and (wanted is None or (wanted and trained.thinks)):
            return trained
        thinks = self._thinks_unasked if wanted is None else wanted
        format = self._format("think" if thinks else "plain")
        if format.thinks and wanted is False:
            raise InputError("This model's chat template can't turn thinking off.")
        return format


def _envelope(request: ChatRequest, kind: str) -> dict[str, Any]:
    name, now = f"chatcmpl-{secrets.token_hex(12)}", int(time.time())
    return {"id": name, "object": kind, "created": now, "model": request.model}


def _choice(
    deltas: Sequence[Delta], field: str, request: ChatRequest, *, is_first: bool
) -> dict[str, Any]:
    message = {"role": "assistant"} if is_first else {}
    message["content"] = "".join(delta.content for delta in deltas)
    if reasoning := "".join(delta.reasoning for delta in deltas):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # Clients read either.
    log_probs = {"content": [token for delta in deltas for token in delta.log_probs]}
    return {
        "index": deltas[0].number,
        field: message,
        "logprobs": log_probs if request.logprobs else None,
        "finish_reason": deltas[-1].finish_reason,
    }


def _usage(job: Job, tokens: int) -> dict[str, int]:
    prompt = len(job.prompt.ids)
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
