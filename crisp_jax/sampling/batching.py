"""Continuous batching: each step refills the slots, caches what they lack, and decodes a burst."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from crisp_jax.data.tokens import Tokens, pad_tokens
from crisp_jax.sampling.buffer import NO_ROW, Assignment
from crisp_jax.sampling.decoding import Drawn, StopAt
from crisp_jax.sampling.prefill import plan_chunks
from crisp_jax.sampling.requests import Requests, ResponseId, Turn
from crisp_jax.sampling.rollout import Completions, SamplingParams
from crisp_jax.sampling.runner import ModelRunner
from crisp_jax.sampling.schedule import ReplicaScheduler, deal
from crisp_jax.sampling.sizes import Workload
from crisp_jax.sampling.streaming import Guidance, NewTokens, StreamOptions
from crisp_jax.statistics.metrics import Mean, Metrics


@dataclasses.dataclass
class TokenCounts:
    """What sampling has cost."""

    drawn: int = 0
    decoded: int = 0  # As `drawn`, but counting idle slots too.
    prefilled: int = 0  # Of prompts, replies and rebuilt responses.
    steps: int = 0  # Each draws one token in every live slot.


class Batcher:
    """Moves requests through the runner. It works on ids, and takes them to be valid.

    Attributes:
        requests: every request that has not been removed, finished or not.
        counts: what the steps have cost. A caller may replace it, to count from zero.
        streamed: what the last step drew, if it was given a `stream`.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.requests, self.counts = runner, Requests(), TokenCounts()
        self.streamed: dict[ResponseId, NewTokens] = {}
        self._replicas: list[ReplicaScheduler] = []
        self._new_rows: list[int] = []  # These have no replica yet.
        self._new_turns: list[int] = []  # The rows whose turn has ended, and was not yet read.
        self._replies: list[np.ndarray] = []  # Their tokens are not yet in the buffer.

    def resize(self, workload: Workload) -> None:
        """Changes the sizes. While there are requests, lengths may only grow."""
        self.runner.resize(workload)
        self.reset()

    def reset(self) -> None:
        """Frees the cache, and the buffer too if there is no request."""
        requests, sizes = self.requests, self.runner.sizes
        self.runner.free_cache()
        if not requests.by_id:
            self.runner.free_buffer()
        requests.resize(sizes.max_prompts * sizes.group_size)
        self.requeue()

    def requeue(self) -> None:
        """Forgets what is cached, and queues every request again, in the order of arrival."""
        self._replicas, self._new_rows = [], self.requests.rows_of(self.requests.by_id)

    def add(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        key: np.ndarray,
        *,
        multi_turn: bool,
        adapter: int,
        limits: np.ndarray | None = None,
    ) -> int:
        """Queues a request, and returns its id."""
        is_greedy = params.temperature == 0
        request = self.requests.add(
            prompt,
            params.n,
            key=key,
            limit=params.max_tokens if limits is None else limits,
            temperature=params.temperature,
            top_k=0 if is_greedy else min(params.top_k, 2**31 - 1),
            top_p=1 if is_greedy else params.top_p,
            repetition_penalty=params.repetition_penalty,
            rationale_budget=min(params.rationale_budget, params.max_tokens),
            constrain=params.constrain,
            adapter=adapter,
            multi_turn=multi_turn,
        )
        self._new_rows += self.requests.rows_of([request])
        return request

    def go_on_from(
        self, ids: Sequence[int], begun: Completions, ended: np.ndarray, paused: np.ndarray
    ) -> None:
        """Gives new requests the first groups of `begun` as their responses so far.

        `ended` and `paused` are masks with a row for each of those requests.
        """
        self._send()
        rows, table = self._rows(ids, begun.ended.shape), self.requests.table
        turn_start = self.runner.write_begun(rows, begun)
        rows, real = rows[: len(ids)], slice(len(ids))
        table["length"][rows] = jax.device_get(begun.responses.length)[real]
        table["turn_start"][rows] = turn_start[real]
        table["ended"][rows], table["paused"][rows] = ended, paused

    def remove(self, ids: Sequence[int]) -> None:
        rows = set(self.requests.rows_of(ids))
        self._replies = [tokens for tokens in self._replies if tokens[0, 0] not in rows]
        self._new_rows = [row for row in self._new_rows if row not in rows]
        self._new_turns = [row for row in self._new_turns if row not in rows]
        for replica in self._replicas:
            replica.remove(rows)
        for request in ids:
            self.requests.remove(request)

    def step(self, *, stop_early: bool, stream: StreamOptions | None = None) -> bool:
        """Decodes a burst, and returns whether there was anything to decode."""
        self.streamed = {}
        try:
            self._send()
            self._schedule()
            has_work = any(replica.live for replica in self._replicas)
            if has_work:
                self._decode(stop_early, stream)
        except BaseException:  # Such as Ctrl-C, which may have left the cache half written.
            self.reset()
            raise
        return has_work

    def new_turns(self, ids: Iterable[int]) -> list[Turn]:
        """Returns the turns of these requests that have ended, and were not returned before."""
        wanted, owners = set(ids), self.requests.table["request"]
        rows = [row for row in self._new_turns if owners[row] in wanted]
        self._new_turns = [row for row in self._new_turns if owners[row] not in wanted]
        if not rows:
            return []
        turns = []
        for row, ids in zip(self.requests.table[rows], self.runner.read_ids(rows), strict=True):
            response = ResponseId(int(row["request"]), int(row["number"]))
            turns.append(Turn(response, ids[row["turn_start"] : row["length"]].tolist()))
        return turns

    def reply(self, row: int, ids: Sequence[int], least_turn: int) -> bool:
        """Ends a pause. Returns whether there are `ids`, with room for `least_turn` after them."""
        table = self.requests.table
        table["paused"][row] = False
        self._new_turns = [other for other in self._new_turns if other != row]
        index = table["length"][row] + np.arange(len(ids))
        if not len(ids) or index[-1] + least_turn >= table["limit"][row]:
            return False
        self._replies.append(np.stack([np.full_like(index, row), index, ids], 1))
        table["length"][row] = table["turn_start"][row] = index[-1] + 1
        table["ended"][row] = False
        return True

    def read(
        self, ids: Sequence[int], params: SamplingParams, pad_to: int
    ) -> tuple[Completions, np.ndarray, np.ndarray]:
        """Returns these requests' responses, their lengths, and whether each group is finished."""
        self._send()
        rows, table = self._rows(ids, (max(len(ids), pad_to), params.n)), self.requests.table
        is_real = rows != NO_ROW
        rows = np.where(is_real, rows, 0)
        lengths, ended = table["length"][rows] * is_real, table["ended"][rows] & is_real
        completions = self.runner.read_completions(rows, lengths, ended, params.max_tokens)
        return completions, lengths, (self.requests.done[rows] | ~is_real).all(1)

    def metrics(self, ids: Sequence[int]) -> Metrics:
        """Returns these requests' tokens, and the steps and idle slots of all of `counts`."""
        rows, counts = self.requests.table[self.requests.rows_of(ids)], self.counts
        return Metrics(
            {"idle_slot_share": Mean(counts.decoded - counts.drawn, counts.decoded)},
            decoding_steps=counts.steps,
            drawn_tokens=int(rows["drawn"].sum()),
            rebuilt_tokens=int(rows["rebuilt"].sum()),
        )

    def _rows(self, ids: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
        """Returns the [B, G] rows of these requests, and then `NO_ROW`."""
        rows = np.full(shape, NO_ROW)
        rows[: len(ids)] = np.reshape(self.requests.rows_of(ids), (len(ids), shape[1]))
        return rows

    def _send(self) -> None:
        """Brings the devices up to date with the requests and replies that have come."""
        if self.requests.has_new_settings:
            self.runner.set_settings(self.requests.settings())
            self.requests.has_new_settings = False
        if self._replies:
            self.runner.write_replies(np.concatenate(self._replies))
            self._replies = []

    def _schedule(self) -> None:
        """Fills the slots, and then the cache with what their responses need."""
        requests, sizes = self.requests, self.runner.sizes
        if not self._replicas:
            count = self.runner.decoding.batch_shards
            self._replicas = [ReplicaScheduler(requests, sizes) for _ in range(count)]
        done = requests.done
        for replica in self._replicas:
            replica.make_way(done)
        if self._new_rows:
            deal(self._new_rows, requests, self._replicas)
            self._new_rows = []
        # The replicas compute their chunks together, so all take in prompts whenever one must.
        admits = any(replica.has_room for replica in self._replicas)
        spans = []
        for replica in self._replicas:
            prompts = replica.admit() if admits else []
            responses = replica.uncached()
            spans.append(prompts + responses)
            self.counts.prefilled += sum(span.end - span.start for span in spans[-1])
            for span in responses:
                requests.table["rebuilt"][span.owner] += span.end * (span.start == 0)
        for chunk in plan_chunks(spans, [replica.pools for replica in self._replicas], sizes):
            self.runner.prefill(chunk)
        if any(kind.is_state for kind in sizes.pages):
            self.runner.reorder_states(np.stack([own.line_up_states() for own in self._replicas]))

    def _decode(self, stop_early: bool, stream: StreamOptions | None) -> None:
        """Decodes until an eighth of the slots can be refilled, or until fewer slots would do."""
        replicas, table, sizes = self._replicas, self.requests.table, self.runner.sizes
        counts = [len(replica.live) for replica in replicas]
        widths = itertools.pairwise([*sizes.widths, 0])
        width, narrower = next(pair for pair in widths if pair[1] < max(counts))
        more_wait = any(own.waiting or len(own.admitted) > sizes.slots for own in replicas)
        in_all = sum(counts) - max(1, sum(counts) // 8) if more_wait or stop_early else 0

        is_live = np.arange(sizes.slots) < np.array(counts)[:, None]
        live = np.array([row for replica in replicas for row in replica.live])
        rows = np.zeros(is_live.shape, int)
        rows[is_live] = live
        assigned = Assignment._make(
            [
                np.where(is_live, rows, NO_ROW),
                table["length"][rows] * is_live,
                table["turn_start"][rows],
            ]
        )
        pages = jax.tree.map(
            lambda *each: np.stack(each), *(replica.slot_pages(width) for replica in replicas)
        )
        has_penalty = (table["repetition_penalty"][live] != 1).any()
        prompts = self._prompts(rows, is_live) if has_penalty else None
        stop_at = StopAt._make([in_all, narrower])
        guidance = None
        if stream:
            responses = list(map(ResponseId._make, table[["request", "number"]][live].tolist()))
            guidance = Guidance.of(stream, responses, is_live, self.runner.vocab_size)
        length, ended, drawn = self.runner.decode(
            assigned, width, pages, stop_at, prompts, guidance
        )

        grown = length[is_live] - table["length"][live]
        if stream:
            self.streamed = dict(zip(responses, _new_tokens(drawn, is_live, grown), strict=True))
        self.counts.drawn += int(grown.sum())
        self.counts.steps += int(grown.max())
        table["drawn"][live] += grown
        self.counts.decoded += int(grown.max()) * width * len(replicas)
        table["length"][live] = table["cached"][live] = length[is_live]
        table["ended"][live] = ended[is_live]
        turns = live[ended[is_live] & table["multi_turn"][live]]
        table["paused"][turns] = True
        self._new_turns += turns.tolist()

    def _prompts(self, rows: np.ndarray, is_live: np.ndarray) -> Tokens:
        """Returns the [D, S, P] prompts of the slots."""
        slots = zip(rows.flat, is_live.flat, strict=True)
        prompts = [self.requests.prompt_of(row) if live else [] for row, live in slots]
        ids, length = pad_tokens(prompts, rows.size, self.runner.sizes.max_prompt_length)
        return Tokens(ids.reshape(*rows.shape, -1), length.reshape(rows.shape))


def _new_tokens(drawn: Drawn, is_live: np.ndarray, counts: np.ndarray) -> list[NewTokens]:
    assert drawn.top is not None
    arrays = [x[is_live] for x in jax.device_get((drawn.ids, *drawn.top))]
    return [NewTokens(*(x[i].T[:count] for x in arrays)) for i, count in enumerate(counts)]
