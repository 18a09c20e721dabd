"""A finite automaton over token ids, which follows an output's text however that was tokenised."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from crisp_jax.models.logits import Allowed

NEVER = 255  # The distance from a state after which no valid output can be finished.


class Automaton(NamedTuple):
    """Tells how far an output has come in its format. Each turn starts in state 0.

    Attributes:
        kinds: each token's kind. All tokens of one kind move the automaton alike.
        moves: the next state, by the state and the token's kind.
        thinks: for each state, whether the marker that ends the rationale is still to come.
        min_tokens_to_finish: by the state and the next token, the fewest tokens that a valid
            output needs after that one. Only an automaton that has this can constrain sampling.
    """

    kinds: Int[Array, " V"]
    moves: Int[Array, "states kinds"]
    thinks: Bool[Array, " states"]
    min_tokens_to_finish: UInt8[Array, "states V"] | None = None

    @classmethod
    def for_marker(cls, moves: np.ndarray) -> "Automaton":
        """Returns the automaton of a [state, id] table whose last state has found the marker."""
        states, V = moves.shape
        return cls(np.arange(V), moves, np.arange(states) < states - 1)  # type: ignore[arg-type]

    def after(self, state: Array | int, token: Array) -> Array:
        """Returns the state that `token` leads to."""
        return self.moves[state, self.kinds[token]]

    def states(
        self, ids: Int[Array, "*B R"], restarts: Bool[Array, "*B R"] | None = None
    ) -> tuple[Int[Array, "*B R"], Int[Array, "*B R"]]:
        """Returns the state before each token, and the state after it.

        A token that `restarts` marks is read from state 0.
        """

        def advance(state: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
            tokens, restart = inputs
            state = state if restart is None else jnp.where(restart, 0, state)
            after = self.after(state, tokens)
            return after, (state, after)

        by_index = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), (ids, restarts))
        _, states = jax.lax.scan(advance, jnp.zeros(ids.shape[:-1], int), by_index)
        return jnp.moveaxis(states[0], 0, -1), jnp.moveaxis(states[1], 0, -1)

    def shortest_output(self, state: int = 0) -> int:
        """Returns the fewest tokens that finish a valid output from `state`."""
        assert self.min_tokens_to_finish is not None
        return int(self.min_tokens_to_finish[state].min()) + 1

    def allowed(self, state: Array, room: Array) -> Allowed | None:
        """Returns the tokens with which a valid output can still end within `room` more tokens."""
        if self.min_tokens_to_finish is None:
            return None
        return Allowed(self.min_tokens_to_finish, state, jnp.minimum(room, NEVER))


class TokenRules(NamedTuple):
    """All that the sampler needs to know of a tokenizer and an output format.

    Attributes:
        end_ids: the tokens that end a turn.
        separator_ids: what the sampler writes when a rationale's budget runs out.
        automaton: follows the format.
        suppressed_ids: control tokens that are never drawn.
    """

    end_ids: Sequence[int]
    separator_ids: Sequence[int]
    automaton: Automaton
    suppressed_ids: Sequence[int] = ()


def between_turns(
    ids: Int[Array, "*B R"], sampled: Bool[Array, "*B R"], end_ids: Int[Array, " E"]
) -> Bool[Array, "*B R+1"]:
    """Returns for each index up to R whether the last token drawn before it ended a turn.

    In an episode, that holds for the tokens of a reply and for the first of the next turn.
    """

    def latest(marks: Array) -> Array:
        return jax.lax.cummax(marks * jnp.arange(1, ids.shape[-1] + 1), axis=ids.ndim - 1)

    last_end = latest(sampled & (ids[..., None] == end_ids).any(-1))
    is_over = (last_end > 0) & (last_end == latest(sampled))
    return jnp.concatenate([jnp.zeros_like(is_over[..., :1]), is_over], -1)


def over_tokens(
    moves: np.ndarray, tokens: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an automaton's `kinds` and `moves` over tokens, from its `moves` over symbols.

    Each token is given as a sequence of symbols, such as its bytes.
    """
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
    """Returns for each state the fewest moves to one of the `goals`, or `NEVER`."""
    known = np.where(goals, 0, NEVER)
    while not np.array_equal(known, nearer := np.minimum(known, known[moves].min(1) + 1)):
        known = nearer
    return known.astype(np.uint8)
