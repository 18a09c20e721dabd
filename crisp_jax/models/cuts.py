"""Truncates a prompt by dropping turns and text, so that the chat template's markup stays whole."""

import bisect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from data_gen.common.cultures import culture_heading
from data_gen.common.errors import InputError

Turns = list[Mapping[str, str]]
Prompt = str | Sequence[Mapping[str, str]]

NORM_HEADING = "\n\nNorm: "
_CULTURE = re.compile(re.escape(culture_heading("NAME")).replace("NAME", "(.+)"))
_SYSTEM_ROLES = ("system", "developer")
_MIN_QUESTION_TOKENS = 16  # Truncation leaves the question at least this many tokens.


class Reader(Protocol):
    """What truncation needs to know about a model. `Chat` implements it."""

    name: str
    context: int

    def last_tokens(self, text: str, count: int) -> str: ...


class Fitted(NamedTuple):
    """A prompt that fits its limit, as turns and as token ids."""

    turns: Turns
    ids: list[int]
    is_cut: bool


class _Message(NamedTuple):
    """A message's parts, of which only the body may be truncated. Any of them may be empty."""

    culture: str
    body: str
    norm: str

    @classmethod
    def of(cls, text: str) -> "_Message":
        heading = found[0] if (found := _CULTURE.match(text)) else ""
        body, norm_heading, norm = text.removeprefix(heading).partition(NORM_HEADING)
        return cls(heading, body, norm_heading + norm)

    def with_body(self, body: str) -> str:
        return self.culture + body + self.norm


def as_turns(prompt: Prompt) -> Turns:
    """Returns the prompt as chat messages. A string becomes a single user message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def culture_in(prompt: Prompt) -> str:
    """Returns the name in the prompt's latest culture heading, or "" if it has none."""
    headings = (_CULTURE.match(turn["content"]) for turn in reversed(as_turns(prompt)))
    return next((found[1] for found in headings if found), "")


def without_culture(prompt: Prompt) -> Prompt:
    """Returns the prompt with no culture heading in any turn."""
    if isinstance(prompt, str):
        return prompt.removeprefix(_Message.of(prompt).culture)
    return [{**turn, "content": str(without_culture(turn["content"]))} for turn in prompt]


def cut_to_fit(
    prompt: Prompt, encode: Callable[[Turns], list[int]], limit: int, reader: Reader
) -> Fitted:
    """Returns the prompt, truncated to `limit` tokens.

    The earliest turns are dropped first, and then the start of the last question. System turns, the
    culture's heading, the norm and whatever `encode` adds are always kept. If those leave no room
    for a question, `limit` applies only to the rest, within the model's context.

    Args:
        prompt: a string, or chat messages.
        encode: returns the token ids of some messages, with the chat template applied.
        limit: the most tokens to keep.
        reader: the model's tokenizer.

    Raises:
        InputError: if the parts that are always kept fill the model's context.
    """
    turns = as_turns(prompt)
    if len(ids := encode(turns)) <= limit:
        return Fitted(turns, ids, False)
    starts = [i for i, turn in enumerate(turns) if turn["role"] == "user"] or [0]
    overhead = len(encode(_shortened(_from_turn(turns, starts[-1]), 0, reader)))
    if overhead + _MIN_QUESTION_TOKENS > limit:
        limit = overhead + min(max(limit, _MIN_QUESTION_TOKENS), (reader.context - overhead) // 2)
        if len(ids) <= limit:
            return Fitted(turns, ids, False)
    if overhead + _MIN_QUESTION_TOKENS > limit:
        raise InputError(
            f"{reader.name} reads {reader.context} tokens, and the template, system turn, culture, "
            f"norm and instruction take {overhead} of them in the conversation that starts "
            f"{turns[0]['content'][:60]!r}. These are never cut. Shorten them, or use a model "
            "with a longer context."
        )

    def fits(start: int) -> bool:
        return len(encode(_from_turn(turns, start))) <= limit

    first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    latest = kept = _from_turn(turns, starts[first])
    room = limit - overhead
    if len(ids := encode(latest)) > limit:
        while len(ids := encode(kept := _shortened(latest, room, reader))) > limit:
            room = min(room - 1, room * (limit - overhead) // (len(ids) - overhead))
    return Fitted(kept, ids, True)


def _from_turn(turns: Turns, start: int) -> Turns:
    """Returns the system turns, and all turns from `start` on.

    If a dropped turn named the culture, its heading moves to the first turn that is kept.
    """
    system = [turn for turn in turns[:start] if turn["role"] in _SYSTEM_ROLES]
    first, *rest = turns[start:]
    if (culture := culture_in(turns)) and not culture_in([*system, first, *rest]):
        first = {**first, "content": culture_heading(culture) + first["content"]}
    return [*system, first, *rest]


def _shortened(turns: Turns, room: int, reader: Reader) -> Turns:
    """Returns the turns with only the last `room` tokens of each body. System turns stay whole."""

    def shortened(turn: Mapping[str, str]) -> Mapping[str, str]:
        message = _Message.of(turn["content"])
        return {**turn, "content": message.with_body(reader.last_tokens(message.body, room))}

    return [turn if turn["role"] in _SYSTEM_ROLES else shortened(turn) for turn in turns]
