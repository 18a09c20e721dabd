"""A packed batch. Each row holds groups end to end, and a group's responses share its prompt.

    | prompt A | a1 | a2      | a3 | prompt B   | b1  | b2 | padding |

A token attends to the earlier tokens of its own response, and its group's prompt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

PADDING = -1


class Spans(NamedTuple):
    """The attention mask, as two ranges for each token.

    Token i attends from `start` to i. A response's token also attends to its prompt, from
    `prompt_start` up to `prompt_end`. Padding attends only to itself.
    """

    start: Int[Array, "*N T"]
    prompt_start: Int[Array, "*N T"]
    prompt_end: Int[Array, "*N T"]

    def latest(self, window: int) -> "Spans":
        """Returns the spans under a sliding window of `window` tokens."""
        first = jnp.arange(self.start.shape[-1]) + 1 - window
        in_prompt = jnp.maximum(self.start - first, 0)
        prompt_start = jnp.maximum(self.prompt_start, self.prompt_end - in_prompt)
        return Spans(jnp.maximum(self.start, first), prompt_start, self.prompt_end)


class Pack(NamedTuple):
    """N rows of T tokens, one row for each batch shard. A group appears at most once in a row."""

    ids: Int[Array, "N T"]
    group: Int[Array, "N T"]  # The index of the token's group in the batch, or `PADDING`.
    response: Int[Array, "N T"]  # The response's number in its group, from 1; 0 for other tokens.
    position: Int[Array, "N T"]

    @property
    def in_response(self) -> Bool[Array, "N T"]:
        return self.response > 0

    @property
    def is_last(self) -> Bool[Array, "N T"]:
        """True at each response's last token, where a scorer's output is read."""
        return self.in_response & jnp.roll(self._is_first, -1, axis=1)

    @property
    def spans(self) -> Spans:
        start, prompt_start = _latest(self._is_first), _latest(_changes(self.group))
        prompt_end = _latest(~self.in_response, none=-1) + 1
        prompt_end = jnp.where(
            self.in_response, jnp.maximum(prompt_end, prompt_start), prompt_start
        )
        return Spans(start, prompt_start, prompt_end)

    @property
    def offset(self) -> Int[Array, "N T"]:
        """Each token's index within its own prompt or response."""
        return jnp.arange(self.ids.shape[1]) - self.spans.start

    @property
    def previous(self) -> Int[Array, "N T"]:
        """The index of the token that predicts each one.

        For a response's first token, that is its prompt's last.
        """
        after = jnp.where(self._is_first, self.spans.prompt_end, jnp.arange(self.ids.shape[1]))
        return jnp.maximum(after - 1, 0)

    @property
    def _is_first(self) -> Bool[Array, "N T"]:
        return _changes(self.group) | _changes(self.response) | (self.group == PADDING)

    def totals(self, values: Float[Array, "N T"]) -> Float[Array, "N T"]:
        """Returns the sum of `values` over each response, repeated at each of its tokens."""
        start = self.spans.start
        sums = jax.vmap(lambda x, at: jnp.zeros_like(x).at[at].add(x))(values, start)
        return jnp.take_along_axis(sums, start, axis=1)

    def read(self, values: Shaped[Array, "B G *R"]) -> Shaped[Array, "N T"]:
        """Returns per-group, per-response or per-token `values`, laid out as the pack is.

        `values` has the shape [B], [B, G] or [B, G, R]. Prompts and padding get zero.
        """
        index = (self.group, self.response - 1, self.offset)[: values.ndim]
        return jnp.where(self.in_response, values[index], jnp.zeros((), values.dtype))

    def filled(self, ids: Int[Array, "B G R"]) -> "Pack":
        """Returns the pack with its responses' ids taken from a rollout that is on the devices."""
        return self._replace(ids=jnp.where(self.in_response, self.read(ids), self.ids))

    def write(self, into: Float[Array, "B G"], values: Float[Array, "N T"]) -> Float[Array, "B G"]:
        """Returns `into`, with each response's entry set to `values` at its last token."""
        group = jnp.where(self.is_last, self.group, len(into))
        return into.at[group, self.response - 1].set(values, mode="drop")

    def write_tokens(
        self, into: Float[Array, "B G R"], values: Float[Array, "N T"]
    ) -> Float[Array, "B G R"]:
        """Returns `into`, with each response token's entry set to its value. This undoes `read`."""
        group = jnp.where(self.in_response, self.group, len(into))
        return into.at[group, self.response - 1, self.offset].set(values, mode="drop")


def _changes(x: Int[Array, "N T"]) -> Bool[Array, "N T"]:
    return (x != jnp.roll(x, 1, axis=1)) | (jnp.arange(x.shape[1]) == 0)


def _latest(marks: Bool[Array, "N T"], none: int = 0) -> Int[Array, "N T"]:
    """Returns the index of the nearest mark at or before each token."""
    return jax.lax.cummax(jnp.where(marks, jnp.arange(marks.shape[1]), none), axis=1)
