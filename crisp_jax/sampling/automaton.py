"""A finite automaton over token ids, which follows an output's text however that was tokenised."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from crisp_jax.models.logits import Allowed

NEVER = 255


class Automaton(NamedTuple):
    """It starts in state 0. With `needs`, it constrains the policy."""

    kinds: Int[Array, " V"]  # Tokens of one kind move it alike.
    moves: Int[Array, "states kinds"]
    thinks: Bool[Array, " states"]  # The rationale's marker is still to come.
    needs: UInt8[Array, "states V"] | None = None  # The fewest tokens to finish after this one.

    @classmethod
    def for_marker(cls, moves: np.ndarray) -> "Automaton":
        """From [state, id] -> state, where the last state means that the marker was found."""
        states, V = moves.shape
        return cls(np.arange(V), moves, np.arange(states) < states - 1)  # type: ignore[arg-type]

    def after(self, state: Array | int, token: Array) -> Array:
        return self.moves[state, self.kinds[token]]

    def states(self, ids: Int[Array, "*B R"]) -> tuple[Int[Array, "*B R"], Int[Array, "*B R"]]:
        """The state before each token, and after it."""

        def advance(state: Array, tokens: Array) -> tuple[Array, tuple[Array, Array]]:
            after = self.after(state, tokens)
            return after, (state, after)

        _, states = jax.lax.scan(advance, jnp.zeros(ids.shape[:-1], int), jnp.moveaxis(ids, -1, 0))
        return jnp.moveaxis(states[0], 0, -1), jnp.moveaxis(states[1], 0, -1)

    def allowed(self, state: Array, room: Array) -> Allowed | None:
        """The tokens after which a valid output can still end within `room` tokens in all."""
        if self.needs is None:
            return None
        return Allowed(self.needs, state, jnp.minimum(room, NEVER))


def over_tokens(
    moves: np.ndarray, tokens: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Lifts [state, symbol] -> state to tokens, each a sequence of symbols: kinds, and moves."""
    columns = [np.arange(len(moves), dtype=moves.dtype)]
    numbers = {columns[0].tobytes(): 0}

    @functools.cache
    def extended(kind: int, symbol: int) -> int:
        column = moves[columns[kind], symbol]
        number = numbers.setdefault(column.tobytes(), len(columns))
        if number == len(columns):
            columns.append(column)
        return number

    found = [functools.reduce(extended, token, 0) for token in tokens]
    used, kinds = np.unique(found, return_inverse=True)
    return kinds, np.stack([columns[kind] for kind in used], 1)


def distances(moves: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """For each state, the fewest moves to one of the `goals`, or `NEVER`."""
    known = np.where(goals, 0, NEVER)
    while not np.array_equal(known, nearer := np.minimum(known, known[moves].min(1) + 1)):
        known = nearer
    return known.astype(np.uint8)
