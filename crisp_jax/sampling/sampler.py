"""The public sampler: it keeps its weights, cache and queue, and takes requests while it runs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from crisp_jax.models.decoder import split_trained
from crisp_jax.models.memory import return_freed_memory
from crisp_jax.models.model import Model
from crisp_jax.parallel.programs import Program
from crisp_jax.sampling import episodes
from crisp_jax.sampling.admission import Admission
from crisp_jax.sampling.automaton import TokenRules
from crisp_jax.sampling.batch import PromptBatch
from crisp_jax.sampling.batching import Batcher, TokenCounts
from crisp_jax.sampling.environment import Environment
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.open_environment import OpenEnvironment
from crisp_jax.sampling.prompts import AnyPrompt
from crisp_jax.sampling.queued import QueuedBatch, run_batches
from crisp_jax.sampling.requests import ResponseId, Turn
from crisp_jax.sampling.rollout import Completions, EncodedPrompt, Rollout, SamplingParams
from crisp_jax.sampling.runner import ModelRunner
from crisp_jax.sampling.sizes import SizeLimits, Sizes, Workload
from crisp_jax.sampling.streaming import Masks, NewTokens, StreamOptions
from data_gen.common.errors import InputError


class Sampler:
    """Samples from a language model by continuous batching, over a paged cache.

    `sample` answers a batch of prompts. It is a loop over `add`, `step` and `take`, which let
    requests come and go while others run. Each request has its own `SamplingParams`, key and
    adapter, and none of those recompiles the model. On several hosts, every host must make the same
    calls.

    The four sizes fix the compiled shapes. A size that is not given follows the requests, and the
    model is compiled again whenever such a size has to grow.

    Args:
        model: the sampler copies its weights. `update_weights` renews the copy.
        format: how the model is asked for a rationale and an answer. By default, as it was in
            training. A model that was not trained here is asked for a plain answer.
        max_prompt_length: a longer prompt is cut to this many tokens, with a warning.
        max_tokens: the most tokens that a request may ask for, and the default for `sample`.
        max_prompts: the most prompts that are decoded at once. Any further ones wait.
        group_size: the usual number of responses to a prompt.
        multi_turn: whether to size the cache for episodes, which keep theirs while they wait.
        adapters: with LoRA, how many sets of adapters it holds, for requests to choose from.
        int8: whether its copy of the layers' matrices is in int8, which changes what is drawn.
        reserved_bytes: what others hold on each chip. By default, the model's own weights.
        rules: stands in for the tokenizer of a model that has none. Prompts must then be encoded.

    Attributes:
        format: as given or stored, or None for a model that has no tokenizer.
        runtime: the model's.
        adapters: as given.
        decoding: the runtime on the mesh that is used for decoding.
    """

    def __init__(
        self,
        model: Model,
        *,
        format: Format | None = None,
        max_prompt_length: int | None = None,
        max_tokens: int | None = None,
        max_prompts: int | None = None,
        group_size: int | None = None,
        multi_turn: bool = False,
        adapters: int = 1,
        int8: bool = False,
        reserved_bytes: int = 0,
        rules: TokenRules | None = None,
    ) -> None:
        if model.decoder.score is not None:
            raise InputError("This model is a classifier. A sampler needs a language model.")
        if adapters < 1 or (adapters > 1 and not model.decoder.has_adapters):
            raise InputError(f"adapters is {adapters}. It must be 1, or with a lora_rank, more.")
        self._admission = Admission(model, format, rules)
        self.format, self._rules = self._admission.format, self._admission.rules
        self.runtime, self.adapters = model.runtime, adapters
        self._runner = ModelRunner(
            model.decoder, self._rules, self.runtime, reserved_bytes, adapters=adapters, int8=int8
        )
        self._batcher, self.decoding = Batcher(self._runner), self._runner.decoding
        self._asked: dict[int, tuple[EncodedPrompt, SamplingParams]] = {}
        self._unreported: dict[int, None] = {}  # The requests that `step` has yet to return.
        self._next_position = 0
        self._workload: Workload | None = None
        self._multi_turn = multi_turn
        self.resize(
            max_prompt_length=max_prompt_length,
            max_tokens=max_tokens,
            max_prompts=max_prompts,
            group_size=group_size,
        )

        params, _ = split_trained(model.decoder)
        self._param_shapes = {name: weight.shape for name, weight in params.items()}
        if all(isinstance(weight, jax.Array) for weight in jax.tree.leaves(model.decoder)):
            self.update_weights(params)

    def sample(
        self,
        prompts: Sequence[AnyPrompt],
        *,
        n: int = 1,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        rationale_budget: int | None = None,
        constrain: bool | None = None,
        adapter: int = 0,
        seed: int = 0,
        positions: Sequence[int] | np.ndarray | None = None,
        limits: np.ndarray | None = None,
        begun: Rollout | None = None,
        until: Callable[[np.ndarray], bool] | None = None,
        environment: Environment | OpenEnvironment | None = None,
        max_turns: int = 4,
        pad_to: int = 0,
    ) -> Rollout:
        """Returns a group of `n` responses to each prompt.

        A token's random numbers come from `seed`, its group's position, its response's number and
        its own index. They never depend on what else is being sampled.

        Args:
            prompts: each is text, a list of turns, an `Example` or an `EncodedPrompt`. A model that
                was trained to read the culture is told an example's.
            n: the number of responses to each prompt.
            max_tokens: the most in a response. By default the sampler's, or else as in training.
            temperature: divides the logits. At 0, the likeliest token is taken.
            top_k: see `SamplingParams`.
            top_p: see `SamplingParams`.
            repetition_penalty: see `SamplingParams`.
            rationale_budget: see `SamplingParams`. By default, as in training.
            constrain: see `SamplingParams`. By default, as in training.
            adapter: the index of one of those that `update_weights` was given.
            seed: of the random numbers.
            positions: a number for each group, such as its place in the data. By default they
                count up from one call to the next, so that every call draws anew.
            limits: the [B, G] most tokens of each response, none above `max_tokens`.
            begun: groups to go on with, which come before those of `prompts`. `positions` and
                `limits` cover them too. Their caches are rebuilt under the current weights.
            until: is given whether each group has finished, and returns whether to stop. The
                unfinished groups are then returned as they stand.
            environment: answers each turn, so that a response is a whole episode.
            max_turns: the most turns that the model takes in an episode.
            pad_to: the arrays are padded with empty groups up to this number.
        """
        stored = self._admission.stored
        if rationale_budget is None:
            rationale_budget = stored.get("rationale_budget", 0)
        params = SamplingParams(
            n=n,
            max_tokens=self._admission.default_max_tokens if max_tokens is None else max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            rationale_budget=rationale_budget,
            constrain=stored.get("constrain", False) if constrain is None else constrain,
        )
        batch = PromptBatch(
            prompts,
            params,
            adapter=adapter,
            seed=seed,
            positions=positions,
            limits=limits,
            begun=begun,
            until=until,
            environment=environment,
            max_turns=max_turns,
            pad_to=pad_to,
        )
        return self.sample_together([batch])[0]

    def sample_together(self, batches: Sequence[PromptBatch]) -> list[Rollout]:
        """Returns a rollout for each batch, as `sample` would, but decodes them all at once."""
        encode = self._admission.encode
        encoded = [
            [*(own.begun.prompts if own.begun else ()), *encode(own.prompts, own.params)]
            for own in batches
        ]
        groups = sum(max(batch.groups, batch.pad_to) for batch in batches)
        for batch, prompts in zip(batches, encoded, strict=True):
            self._make_room(prompts, batch.params, batch_size=groups)
        with contextlib.ExitStack() as stack:
            self._batcher.counts = TokenCounts()
            queued = [self._queue(*pair, stack) for pair in zip(batches, encoded, strict=True)]
            run_batches(queued, self._batcher, advance=self._advance, reply=self.reply)
            return [self._result(each) for each in queued]

    def add(
        self,
        prompt: AnyPrompt,
        params: SamplingParams,
        *,
        key: Any = None,
        adapter: int = 0,
        multi_turn: bool = False,
    ) -> int:
        """Queues a request, and returns its id. Nothing is computed until `step` is called.

        Args:
            prompt: as for `sample`.
            params: how its responses are drawn.
            key: a JAX random key. By default, each request gets a new one.
            adapter: as for `sample`.
            multi_turn: whether a response waits after each turn for `reply`.
        """
        (encoded,) = self._admission.encode([prompt], params)
        self._make_room([encoded], params, batch_size=None)
        if key is None:
            (key,) = self._runner.group_keys(0, self._take_positions(1))
        elif jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.key_data(key)
        return self._add(encoded, params, np.asarray(key), multi_turn=multi_turn, adapter=adapter)

    def step(self, *, stop_early: bool = True) -> list[int]:
        """Advances the requests, and returns the ids of those that have newly finished.

        It fills idle slots from the queue, and then decodes up to 64 tokens in each.

        Args:
            stop_early: whether to return once an eighth of the running responses have ended,
                even if no other is waiting for their slots.
        """
        self._advance(stop_early=stop_early)
        unfinished = self._batcher.requests.unfinished()
        finished = [request for request in self._unreported if request not in unfinished]
        for request in finished:
            del self._unreported[request]
        return finished

    def stream(
        self, most_tokens: int = 8, *, allowed: Masks | None = None, log_probs: bool = False
    ) -> dict[ResponseId, NewTokens]:
        """Advances the requests as `step` does, and returns the tokens that each response gained.

        Args:
            most_tokens: the most that a response gains, up to 64.
            allowed: returns the tokens that a response may draw next, as bits in uint32 words, or
                None for all. If it gives any mask, each response gains just one token.
            log_probs: whether to fill in `top_ids` and `top_log_probs`.
        """
        self._advance(stop_early=True, stream=StreamOptions(most_tokens, allowed, log_probs))
        return self._batcher.streamed

    def stop(self, response: ResponseId) -> None:
        """Ends one response where it stands, as if that were its length limit."""
        requests = self._batcher.requests
        row = requests[response.request].rows[response.number]
        requests.table["limit"][row] = requests.table["length"][row]

    def peek(self, ids: Sequence[int], *, pad_to: int = 0) -> Rollout:
        """Returns the responses of some requests as they stand, and lets those go on.

        Args:
            ids: of requests with equal `params`. Each becomes a group.
            pad_to: the arrays are padded with empty groups up to this number.
        """
        self._batcher.requests.rows_of(ids)  # Refuses an unknown id.
        params = {self._asked[request][1] for request in ids}
        if len(params) != 1 or len(set(ids)) < len(ids):
            raise ValueError(
                "A rollout is made of one or more distinct requests with equal params. Take those "
                "that differ in separate calls."
            )
        return self._rollout(ids, params.pop(), pad_to)

    def take(self, ids: Sequence[int], *, pad_to: int = 0) -> Rollout:
        """Returns what `peek` does, and removes those requests, whether finished or not."""
        rollout = self.peek(ids, pad_to=pad_to)
        self._remove(ids)
        return rollout

    def cancel(self, *ids: int) -> None:
        """Removes the requests with these ids, which frees their slots and their caches."""
        self._remove(list(dict.fromkeys(ids)))

    def new_turns(self) -> list[Turn]:
        """Returns the turns of `multi_turn` requests that have ended since the last call."""
        return self._batcher.new_turns(self._asked)

    def reply(self, response: ResponseId, ids: Sequence[int]) -> bool:
        """Appends a reply to a turn that has ended, and returns whether the response goes on.

        It doesn't go on if there are no `ids`, or if they would leave no room for another turn.

        Args:
            response: the turn's `response`.
            ids: all that comes before the model's next turn, as `Format.encode_next` gives it.
        """
        row = int(self._batcher.requests[response.request].rows[response.number])
        if not self._batcher.requests.table["paused"][row]:
            raise ValueError(f"{response} is not waiting for a reply.")
        self._admission.check_ids(ids)
        is_constrained = self._asked[response.request][1].constrain
        least_turn = self._rules.automaton.shortest_output() if is_constrained else 1
        return self._batcher.reply(row, ids, least_turn)

    def update_weights(self, params: Mapping[str, Any], *more: Mapping[str, Any]) -> None:
        """Renews the sampler's copy of the weights. Requests under way get their caches rebuilt.

        Args:
            params: all the trained weights by name, as in `trainer.params`. No reference is kept.
            *more: those of adapters 1, 2 and so on. Any that are left out become like `params`.
        """
        if len(more) >= self.adapters:
            raise ValueError(f"The sampler was made with adapters={self.adapters}.")
        for own in (params, *more):
            shapes = {name: weight.shape for name, weight in own.items()}
            if wrong := sorted(shapes.items() ^ self._param_shapes.items()):
                raise ValueError(
                    f"These are not the trained weights of the sampler's model: {wrong[0][0]} is "
                    "missing, unknown or of another shape."
                )
        self._batcher.requeue()
        self._runner.set_weights([params, *more])

    def sleep(self) -> None:
        """Frees the copy of the weights and the cache, until `update_weights` is called."""
        self._runner.set_weights([])
        self._batcher.reset()
        return_freed_memory(self._runner.runtime)

    def resize(
        self,
        *,
        max_prompt_length: int | None = None,
        max_tokens: int | None = None,
        max_prompts: int | None = None,
        group_size: int | None = None,
    ) -> None:
        """Replaces the four sizes that `Sampler` takes. There must be no request under way."""
        if self._asked:
            raise RuntimeError("Take or cancel the sampler's requests before you resize it.")
        limits = SizeLimits(
            max_prompts=max_prompts,
            group_size=group_size,
            max_prompt_length=max_prompt_length,
            max_tokens=max_tokens,
            multi_turn=self._multi_turn,
        )
        self._set_workload(self._admission.limit_to(limits))

    def empty_rollout(
        self, prompts: Sequence[AnyPrompt], params: SamplingParams, *, pad_to: int = 0
    ) -> Rollout:
        """Returns a rollout that has no token yet. When planning, its arrays are only shapes.

        Args:
            prompts: as for `sample`.
            params: how its responses are to be drawn.
            pad_to: the arrays are padded with empty groups up to this number.
        """
        encoded, B = self._admission.encode(prompts, params), max(len(prompts), pad_to)
        self._make_room(encoded, params, batch_size=B)
        shapes = Completions.of(self.runtime.abstract, B, params.n, params.max_tokens)
        lengths, finished = np.zeros((B, params.n), np.int32), np.arange(B) >= len(encoded)
        return self._as_rollout(encoded, params, self.runtime.zeros_like(shapes), lengths, finished)

    def programs(self, *, begun_groups: int = 0, streaming: bool = False) -> Iterator[Program]:
        """Yields the programs that `sample` compiles for a batch of the sampler's sizes.

        Args:
            begun_groups: the number of groups in `begun`, if that will be given.
            streaming: whether they are for `stream` instead.
        """
        settings = self._batcher.requests.settings()
        return self._runner.programs(
            settings, multi_turn=self._multi_turn, begun_groups=begun_groups, streaming=streaming
        )

    @property
    def sizes(self) -> Sizes:
        """The shapes that the programs are compiled for, such as the number of `slots`."""
        return self._runner.sizes

    @property
    def weight_bytes(self) -> int:
        """The size of the copy of the weights, on one chip."""
        return self._runner.weight_bytes

    @property
    def held_bytes(self) -> int:
        """All that the sampler holds on one chip while it is awake."""
        return self._runner.held_bytes

    @property
    def scratch_bytes(self) -> float:
        """An estimate of what one chip needs beyond that, while a program runs."""
        return self._runner.scratch_bytes

    def _take_positions(self, count: int) -> np.ndarray:
        self._next_position += count
        return np.arange(self._next_position - count, self._next_position)

    def _make_room(
        self, prompts: Sequence[EncodedPrompt], params: SamplingParams, *, batch_size: int | None
    ) -> None:
        replicas = self.decoding.batch_shards
        workload = self._admission.admit(prompts, params, batch_size=batch_size, replicas=replicas)
        self._set_workload(workload)

    def _set_workload(self, workload: Workload) -> None:
        if workload != self._workload:
            self._workload = workload
            self._batcher.resize(workload)

    def _add(
        self,
        prompt: EncodedPrompt,
        params: SamplingParams,
        key: np.ndarray,
        *,
        multi_turn: bool,
        adapter: int,
        limits: np.ndarray | None = None,
    ) -> int:
        if not 0 <= adapter < self.adapters:
            raise InputError(f"adapter is {adapter}, but the last is {self.adapters - 1}.")
        request = self._batcher.add(
            prompt.ids, params, key, multi_turn=multi_turn, adapter=adapter, limits=limits
        )
        self._asked[request], self._unreported[request] = (prompt, params), None
        return request

    def _remove(self, ids: Sequence[int]) -> None:
        self._batcher.remove(ids)
        for request in ids:
            del self._asked[request]
            self._unreported.pop(request, None)

    def _advance(self, *, stop_early: bool, stream: StreamOptions | None = None) -> bool:
        """Takes a step, and returns whether there was anything to decode."""
        if not self._runner.has_weights:
            if self._param_shapes:
                raise RuntimeError("The sampler is asleep. Call update_weights to wake it.")
            self.update_weights({})
        return self._batcher.step(stop_early=stop_early, stream=stream)

    def _queue(
        self, batch: PromptBatch, prompts: Sequence[EncodedPrompt], stack: contextlib.ExitStack
    ) -> QueuedBatch:
        """Adds a batch's requests, which are removed when `stack` closes."""
        given, environment = batch.positions, batch.environment
        positions = np.asarray(self._take_positions(len(prompts)) if given is None else given, int)
        ids: list[int] = []
        stack.callback(self._remove, ids)
        options: dict[str, Any] = {"multi_turn": environment is not None, "adapter": batch.adapter}
        for i, key in enumerate(self._runner.group_keys(batch.seed, positions)):
            limits = None if batch.limits is None else batch.limits[i]
            ids.append(self._add(prompts[i], batch.params, key, limits=limits, **options))
        queued = QueuedBatch(batch, ids)
        queued.open_dialogues(prompts, positions, self.format, stack)
        queued.restore_begun(self._batcher)
        return queued

    def _result(self, queued: QueuedBatch) -> Rollout:
        rollout = self._rollout(queued.ids, queued.batch.params, queued.batch.pad_to)
        if queued.transcripts is not None:
            rollout = episodes.with_transcripts(rollout, queued.transcripts)
        return dataclasses.replace(rollout, metrics=self._batcher.metrics(queued.ids))

    def _rollout(self, ids: Sequence[int], params: SamplingParams, pad_to: int) -> Rollout:
        completions, lengths, finished = self._batcher.read(ids, params, pad_to)
        prompts = [self._asked[request][0] for request in ids]
        return self._as_rollout(prompts, params, completions, lengths, finished)

    def _as_rollout(
        self,
        prompts: Sequence[EncodedPrompt],
        params: SamplingParams,
        completions: Completions,
        lengths: np.ndarray,
        finished: np.ndarray,
    ) -> Rollout:
        automaton = self._runner.rules.automaton
        if not params.constrain:
            automaton = automaton._replace(min_tokens_to_finish=None)
        return Rollout(
            prompts=prompts,
            completions=completions,
            lengths=lengths,
            finished=finished,
            params=params,
            max_prompt_length=self.sizes.max_prompt_length,
            format=self.format,
            automaton=automaton,
            runtime=self.runtime,
            end_ids=tuple(self._rules.end_ids),
            suppressed_ids=tuple(self._rules.suppressed_ids),
        )
