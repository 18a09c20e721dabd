"""Hands out one replica's pages of one kind.

A sequence first reserves the most pages that it will hold, which decides who may run. It takes them
only as its tokens come, and under a window gives them back as its tokens fall out of sight.
"""

import collections
from collections.abc import Sequence

import numpy as np

from crisp_jax.models.architecture import CacheKind
from crisp_jax.sampling.sizes import Sizes
from crisp_jax.sampling.tables import NOWHERE

Owner = int  # A response's row, or `prompt_owner` of a request.


def prompt_owner(request: int) -> Owner:
    return -1 - request


class PagePool:
    """The pages of one `CacheKind`.

    Attributes:
        unreserved: how many can still be reserved.
    """

    def __init__(self, kind: CacheKind, sizes: Sizes) -> None:
        self.kind, self._sizes = kind, sizes
        self.unreserved = sizes.pages[kind] - sizes.passing_pages(kind)
        self._free = list(range(sizes.pages[kind]))[::-1]
        self._reserved = collections.Counter[Owner]()
        self._tables: dict[Owner, list[int]] = {}
        self._given_back = collections.Counter[Owner]()  # So many of its first pages.

    def lack(self, owner: Owner, tokens: int) -> int:
        """Returns how many more pages a sequence must reserve, to grow to this many tokens."""
        return max(self._sizes.pages_held(self.kind, tokens) - self._reserved[owner], 0)

    def reserve(self, owner: Owner, tokens: int) -> None:
        more = self.lack(owner, tokens)
        self._reserved[owner] += more
        self.unreserved -= more

    def release(self, owner: Owner) -> None:
        self._free += self._tables.pop(owner, [])[self._given_back.pop(owner, 0) :]
        self.unreserved += self._reserved.pop(owner, 0)

    def table(self, owner: Owner, tokens: int = 0) -> list[int]:
        """Returns a sequence's pages in order, with enough for `tokens`.

        Those that it has given back are still listed, and must not be read.
        """
        table = self._tables.setdefault(owner, [])
        while len(table) < self._sizes.table_length(self.kind, tokens):
            table.append(self._free.pop())
        return table

    def slide(self, owner: Owner, cached: int) -> None:
        """Takes back the pages that no token after the first `cached` can see."""
        if self.kind.window:
            unseen = max(cached + 1 - self.kind.window, 0) // self._sizes.page
            self._free += self.table(owner)[self._given_back[owner] : unseen]
            self._given_back[owner] = max(unseen, self._given_back[owner])

    def line_up(self, slots: Sequence[tuple[Owner, Owner]]) -> np.ndarray:
        """Renumbers the states so that slot i has state i, and returns where each comes from.

        Each slot is a response and its prompt. A response that has no state yet copies that one's.
        """
        sources = {
            own: next(iter(self.table(own) or self.table(prompt)), NOWHERE) for own, prompt in slots
        }
        sources |= {owner: own[0] for owner, own in self._tables.items() if own}
        self._tables = {owner: [i] for i, owner in enumerate(sources)}
        unused = range(len(sources), self._sizes.pages[self.kind])
        self._free = list(unused)[::-1]
        return np.array([*sources.values(), *unused])
