"""Which response holds which slot and which pages. Lengths alone decide, so all hosts agree."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.pack import PADDING, Pack
from crisp_jax.sampling.cache import NOWHERE
from crisp_jax.sampling.decoding import IDLE, Slots
from crisp_jax.sampling.sizes import BURST, Sizes


@dataclasses.dataclass
class Work:
    """The responses to write, numbered group by group. The arrays are flat."""

    prompts: Sequence[list[int]]
    limit: np.ndarray
    length: np.ndarray
    ended: np.ndarray
    paused: np.ndarray = dataclasses.field(init=False)  # Those that wait for a partner's reply.

    def __post_init__(self) -> None:
        self.paused = np.zeros(len(self.limit), bool)

    @property
    def group_size(self) -> int:
        return len(self.limit) // len(self.prompts)

    @property
    def done(self) -> np.ndarray:
        return ~self.paused & (self.ended | (self.length >= self.limit))

    def to_cache(self) -> list[EncodedGroup]:
        """What a response needs cached to go on: all but its last token, after the opening one."""
        lengths = self.length.reshape(len(self.prompts), -1).tolist()
        return [
            EncodedGroup(prompt[:-1], [prompt[-1:] * n for n in own])
            for prompt, own in zip(self.prompts, lengths, strict=True)
        ]


class Missing(NamedTuple):
    """What newly admitted responses lack in the cache."""

    prompts: set[int]
    responses: set[int]


class Copy:
    """The queue, slots and pages of one copy of the model."""

    def __init__(self, queue: Sequence[int], work: Work, sizes: Sizes) -> None:
        self.waiting = collections.deque(queue)
        self.admitted: list[int] = []  # These have a cache, and the first of them the slots.
        self._parked: list[int] = []  # These are paused, and keep their cache if there is room.
        self._work, self._sizes, self._free = work, sizes, list(range(sizes.pages))[::-1]
        self._pages: dict[int, list[int]] = collections.defaultdict(list)
        self._prompt_pages: dict[int, list[int]] = {}

    @property
    def live(self) -> list[int]:
        return self.admitted[: self._sizes.slots]

    @property
    def has_room(self) -> bool:
        return bool(self.waiting) and len(self.admitted) < self._sizes.slots

    def make_way(self, done: np.ndarray) -> None:
        """Frees what has ended, and gives the others pages for a burst.

        If those run out, the paused and then the newest lose theirs, to be rebuilt later.
        """
        pages, paused, begun = self._pages, self._work.paused, self._parked + self.admitted
        for response in begun:
            if done[response]:
                self._free += pages.pop(response, [])
        going = [response for response in begun if not (done[response] or paused[response])]
        self._parked = [response for response in begun if paused[response]]
        self.admitted = [response for response in going if response in pages]
        self.waiting.extendleft(response for response in going if response not in pages)
        self._free_prompts()
        while sum(map(self._lack, self.admitted)) > len(self._free):
            if not (cached := [response for response in self._parked if response in pages]):
                self.waiting.appendleft(self.admitted.pop())
            self._free += pages.pop(cached[-1] if cached else self.waiting[0])
            self._free_prompts()
        for response in self.admitted:
            self._pages[response] += self._take(self._lack(response))

    def admit(self) -> Missing:
        """Takes in enough to fill the slots twice, so that prompts are computed many at a time."""
        missing, slots = Missing(set(), set()), self._sizes.slots
        while self.waiting and len(self.admitted) < 2 * slots:
            response = self.waiting[0]
            group, is_begun = response // self._work.group_size, self._work.length[response] > 0
            is_new = group not in self._prompt_pages
            for_prompt = self._sizes.pages_for(len(self._work.prompts[group]) - 1) if is_new else 0
            room_to_grow = len(self.live)
            fits = for_prompt + self._lack(response) + room_to_grow <= len(self._free)
            if not fits or (is_begun and len(self.admitted) >= slots):
                break
            self.admitted.append(self.waiting.popleft())
            self._pages[response] += self._take(self._lack(response))
            if is_new:
                self._prompt_pages[group] = self._take(for_prompt)
                missing.prompts.add(group)
            if is_begun:
                missing.responses.add(response)
        return missing

    def places(self, row: Pack, missing: Missing) -> np.ndarray:
        """Where the cache keeps each token of a row of `Work.to_cache`."""
        places, L = np.full(len(row.ids), NOWHERE, np.int32), self._sizes.page
        segments = np.stack([row.group, row.response], 1)[row.group != PADDING]
        found = np.unique(segments, axis=0, return_index=True, return_counts=True)
        for (group, number), first, count in zip(*(x.tolist() for x in found), strict=True):
            if number or group in missing.prompts:
                response = group * self._work.group_size + number - 1
                pages = np.array(self._pages[response] if number else self._prompt_pages[group])
                index = np.arange(count)
                places[first : first + count] = pages[index // L] * L + index % L
        return places

    def slots(self, width: int) -> Slots:
        """This copy's row of each array."""
        work = self._work
        slots: Any = Slots.of(lambda *shape: np.zeros(shape, np.int32), width, self._sizes)
        slots.response[:] = IDLE
        tables: Any = slots.tables
        members = collections.defaultdict(list)
        for slot, response in enumerate(self.live):
            group, pages = response // work.group_size, self._pages[response]
            prompt = work.prompts[group]
            slots.response[slot], slots.limit[slot] = response, work.limit[response]
            slots.opening[slot], slots.start[slot] = prompt[-1], len(prompt) - 1
            tables.pages[slot, : len(pages)] = pages
            members[group].append(slot)
        M = tables.seated.shape[1]
        readings = (
            (g, own[i : i + M]) for g, own in members.items() for i in range(0, len(own), M)
        )
        for i, (group, seated) in enumerate(readings):
            pages = self._prompt_pages[group]
            tables.prompt_pages[i, : len(pages)] = pages
            tables.prompt_length[i] = len(work.prompts[group]) - 1
            tables.seated[i, : len(seated)] = seated
            tables.seat[seated] = i * M + np.arange(len(seated))
        return slots

    def _lack(self, response: int) -> int:
        longest = min(self._work.length[response] + BURST, self._work.limit[response])
        return self._sizes.pages_for(longest) - len(self._pages.get(response, ()))

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _free_prompts(self) -> None:
        next_up = [self.waiting[0]] if self.waiting else []
        needed = {response // self._work.group_size for response in (*self._pages, *next_up)}
        for group in sorted(self._prompt_pages.keys() - needed):
            self._free += self._prompt_pages.pop(group)


def deal(work: Work, count: int, sizes: Sizes) -> list[Copy]:
    """Even shares of what is begun and of what is not, in runs, so that few groups are parted."""
    left = np.flatnonzero(~work.done)
    begun, fresh = (
        np.array_split(left[(work.length[left] > 0) == b], count) for b in (True, False)
    )
    return [
        Copy([*a.tolist(), *b.tolist()], work, sizes)
        for a, b in zip(begun[::-1], fresh, strict=True)
    ]
