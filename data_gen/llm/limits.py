"""What holds a request back: a provider's rate limits, and the user's budget."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from data_gen.common.errors import InputError


class BudgetReached(InputError):
    """The next call could pass the budget. Everything paid for is stored."""


class Pacer:
    """Spaces the requests to one model evenly, as providers ask. A limit of 0 is no limit."""

    def __init__(self, requests_per_minute: int, tokens_per_minute: int) -> None:
        self._request_seconds = 60 / requests_per_minute if requests_per_minute else 0.0
        self._token_seconds = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._next_start = 0.0

    def book(self, tokens: int) -> float:
        """Takes the next turn for a request of this size. Returns the seconds until then."""
        now = time.monotonic()
        start = max(now, self._next_start)
        self._next_start = start + max(self._request_seconds, tokens * self._token_seconds)
        return start - now

    def charge(self, tokens: int) -> None:
        """Counts tokens that were not known when the turn was booked."""
        self._next_start += tokens * self._token_seconds

    def pause(self, seconds: float) -> None:
        """Gives out no turn for this long."""
        self._next_start = max(self._next_start, time.monotonic() + seconds)


class Budget:
    """A cap on dollars or tokens, over every run in a workdir. A cap of 0 is no cap."""

    def __init__(self, key: str, cap: float, spent: float) -> None:
        self._key, self._cap, self.spent = key, cap, spent
        self._holds: list[float] = []
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, most: float) -> AsyncIterator[None]:
        """Sets aside the most that a call can cost, so that calls in flight can't overspend."""
        while self._cap and self.spent + sum(self._holds) + most > self._cap:
            if not self._holds:
                raise BudgetReached(
                    f"Stopped at the budget: {self.spent:.10g} of {self._cap:.10g} is spent, and "
                    f"the next call could pass it. Raise --config.llm.{self._key} and run the "
                    "same command to go on. No stored reply is paid for again."
                )
            self._released.clear()
            await self._released.wait()
        self._holds.append(most)
        try:
            yield
        finally:
            self._holds.remove(most)
            self._released.set()
