"""Decides which response has which slot and which pages.

Only lengths and the order of requests decide, so all hosts agree without talking. A response goes
by its row in `Requests`.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from crisp_jax.models.architecture import CacheKind
from crisp_jax.sampling.pool import Owner, PagePool, prompt_owner
from crisp_jax.sampling.prefill import Span
from crisp_jax.sampling.requests import Requests
from crisp_jax.sampling.sizes import BURST, Sizes
from crisp_jax.sampling.tables import QueryGroups, SlotPages


class ReplicaScheduler:
    """The queue, the slots and the pages of one replica of the model.

    Attributes:
        waiting: the responses that have no pages, in the order in which they will get some.
        admitted: those that have pages and can go on. The first of them have the slots.
        pools: one for each kind of cache. A sequence has pages in all of them, or in none.
    """

    def __init__(self, requests: Requests, sizes: Sizes) -> None:
        self.waiting: collections.deque[int] = collections.deque()
        self.admitted: list[int] = []
        self.pools = [PagePool(kind, sizes) for kind in sizes.pages]
        self._paused: list[int] = []  # These wait for a reply, and keep their pages if they can.
        self._requests, self._sizes = requests, sizes
        self._holders: set[int] = set()  # The responses that have pages.
        self._prompts: set[int] = set()  # The requests whose prompts have.

    @property
    def live(self) -> list[int]:
        """The responses that have a slot, in the slots' order."""
        return self.admitted[: self._sizes.slots]

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.admitted) + len(self._paused)

    def remove(self, rows: Collection[int]) -> None:
        """Forgets these responses, and frees their pages."""
        self.waiting = collections.deque(row for row in self.waiting if row not in rows)
        self.admitted = [row for row in self.admitted if row not in rows]
        self._paused = [row for row in self._paused if row not in rows]
        for row in sorted(self._holders.intersection(rows)):
            self._release(row)
        self._free_prompts()

    def make_way(self, done: np.ndarray) -> None:
        """Frees the pages of the responses that are `done`, and gives the others pages for a burst.

        If pages run out, paused responses lose theirs, and then the newest. Their caches are
        rebuilt when their turn comes again.
        """
        holders, is_paused = self._holders, self._requests.table["paused"]
        begun = self._paused + self.admitted
        for row in begun:
            if done[row]:
                self._release(row)
        going = [row for row in begun if not (done[row] or is_paused[row])]
        self._paused = [row for row in begun if is_paused[row]]
        self.admitted = [row for row in going if row in holders]
        self.waiting.extendleft(row for row in going if row not in holders)
        self._free_prompts()
        while not self._fit(grown := {row: self._after_burst(row) for row in self.admitted}):
            if not self._evict_paused():
                self.waiting.appendleft(self.admitted.pop())
                self._evict(self.waiting[0])
        self._reserve(grown)

    @property
    def has_room(self) -> bool:
        """Whether a slot is idle while a response waits."""
        return bool(self.waiting) and len(self.admitted) < self._sizes.slots

    def admit(self) -> list[Span]:
        """Gives pages to waiting responses, and returns the prompts that the cache now lacks.

        It takes in enough to fill the slots twice, so that prompts are computed many at a time.
        """
        table, sizes, prompts = self._requests.table, self._sizes, []
        while self.waiting and len(self.admitted) < 2 * sizes.slots:
            row = self.waiting[0]
            request, prompt = int(table["request"][row]), self._requests.prompt_of(row)
            is_new, owner = request not in self._prompts, prompt_owner(request)
            needed = {row: self._after_burst(row), owner: len(prompt) - 1}
            if (
                not self._fit(needed, spare=len(self.live))  # Those need room to grow.
                or (is_new and len(self._prompts) >= sizes.max_prompts)
                or (table["length"][row] > 0 and len(self.admitted) >= sizes.slots)
            ):
                break
            self.admitted.append(self.waiting.popleft())
            self._reserve(needed)
            self._holders.add(row)
            table["cached"][row] = 0
            if is_new:
                self._prompts.add(request)
                span = Span(start=0, end=len(prompt) - 1, known_ids=prompt, owner=owner)
                prompts.append(span._replace(adapter=int(table["adapter"][row])))
        return [span for span in prompts if span.end]

    def hold(self, row: int) -> None:
        """Takes in a response that waits for a reply."""
        self._paused.append(row)

    def uncached(self) -> list[Span]:
        """Returns what the cache lacks of the live responses."""
        table, live = self._requests.table, np.array(self.live, int)
        return [
            Span(
                start=int(table["cached"][row]),
                end=int(table["length"][row]),
                known_ids=[table["opening"][row]],
                owner=row,
                adapter=int(table["adapter"][row]),
                prompt=prompt_owner(int(table["request"][row])),
                prompt_length=int(table["opening_position"][row]),
            )
            for row in live[table["cached"][live] < table["length"][live]].tolist()
        ]

    def slot_pages(self, width: int) -> dict[CacheKind, SlotPages]:
        """Returns this replica's row of the page tables, for a burst over `width` slots."""
        tables = slot_pages_of(lambda *shape: np.zeros(shape, np.int32), width, self._sizes)
        for pool in self.pools:
            if (own := tables[pool.kind]) is not None:
                self._fill(own, pool)
        return tables

    def line_up_states(self) -> np.ndarray:
        """Gives slot i the recurrent state i, and returns `PagePool.line_up`'s order."""
        (pool,) = (pool for pool in self.pools if pool.kind.is_state)
        prompts = map(prompt_owner, self._requests.table["request"][self.live].tolist())
        return pool.line_up(list(zip(self.live, prompts, strict=True)))

    def _fill(self, tables: Any, pool: PagePool) -> None:
        by_request, table = collections.defaultdict(list), self._requests.table
        for slot, row in enumerate(self.live):
            pool.slide(row, int(table["length"][row]))
            pages = pool.table(row, self._after_burst(row))
            tables.own_pages[slot, : len(pages)] = pages
            by_request[int(table["request"][row])].append(slot)
        groups, M = tables.groups, tables.groups.members.shape[1]
        parts = (
            (request, slots[first : first + M])
            for request, slots in by_request.items()
            for first in range(0, len(slots), M)
        )
        for group, (request, members) in enumerate(parts):
            pages = pool.table(prompt_owner(request))
            groups.prompt_pages[group, : len(pages)] = pages
            groups.prompt_length[group] = len(self._requests[request].prompt) - 1
            groups.members[group] = members + members[:1] * (M - len(members))
            groups.place[members] = group * M + np.arange(len(members))

    def _after_burst(self, row: int) -> int:
        """Returns the most tokens that a response can have after the next burst."""
        table = self._requests.table
        return min(int(table["length"][row]) + BURST, int(table["limit"][row]))

    def _fit(self, tokens: Mapping[Owner, int], spare: int = 0) -> bool:
        """Returns whether these sequences can grow so far, with `spare` pages of keys left."""
        return all(
            sum(itertools.starmap(pool.lack, tokens.items())) + spare * (not pool.kind.is_state)
            <= pool.unreserved
            for pool in self.pools
        )

    def _reserve(self, tokens: Mapping[Owner, int]) -> None:
        for pool, (owner, count) in itertools.product(self.pools, tokens.items()):
            pool.reserve(owner, count)

    def _release(self, owner: Owner) -> None:
        self._holders.discard(owner)
        for pool in self.pools:
            pool.release(owner)

    def _evict_paused(self) -> bool:
        """Takes the pages of the newest paused response. Returns whether there was one."""
        if holders := [row for row in self._paused if row in self._holders]:
            self._evict(holders[-1])
        return bool(holders)

    def _evict(self, row: int) -> None:
        self._release(row)
        self._free_prompts()

    def _free_prompts(self) -> None:
        next_up = [self.waiting[0]] if self.waiting else []
        needed = set(self._requests.table["request"][[*self._holders, *next_up]].tolist())
        for request in sorted(self._prompts - needed):
            self._release(prompt_owner(request))
        self._prompts &= needed


def slot_pages_of(make: Callable[..., Any], S: int, sizes: Sizes) -> dict[CacheKind, Any]:
    """Returns page tables in which each array is `make(*shape)`, for a shape without the D.

    Recurrent states need none, since they are lined up with the slots.
    """
    W, M = sizes.slot_groups(S)
    own, shared = sizes.pages_for(sizes.max_tokens), sizes.pages_for(sizes.max_prompt_length)

    def tables() -> SlotPages:
        return SlotPages(make(S, own), QueryGroups(make(W, M), make(S), make(W, shared), make(W)))

    return {kind: None if kind.is_state else tables() for kind in sizes.pages}


def deal(rows: Sequence[int], requests: Requests, replicas: Sequence[ReplicaScheduler]) -> None:
    """Shares new responses among the replicas, so that their loads become as even as they can.

    Those that have tokens already are shared first. A replica gets a run of neighbouring
    responses, so that few prompts are computed on two replicas.
    """
    table, done = requests.table, requests.done
    for is_begun in (True, False):
        left = [row for row in rows if not done[row] and (table["length"][row] > 0) == is_begun]
        loads = np.array([replica.load for replica in replicas])
        counts = np.zeros_like(loads)
        for _ in left:
            counts[(loads + counts).argmin()] += 1
        for replica, own in zip(replicas, np.split(left, counts.cumsum()[:-1]), strict=True):
            for row in own.tolist():
                if table["paused"][row]:
                    replica.hold(row)
                else:
                    replica.waiting.append(row)
