"""How a policy is asked for a rationale and then an answer, and how its output is read."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from crisp_jax.config.training import Style
from crisp_jax.models.chat import Chat, EncodedGroup, Prompt
from data_gen.common.errors import check_choice

_HEADINGS_REQUEST = 'Write your reasoning after "Rationale:", then your answer after "Answer:".'


class Output(NamedTuple):
    """One sampled response. It is valid if it has an answer, and ended by itself."""

    text: str
    rationale: str
    answer: str
    valid: bool


def instructed(prompt: Prompt, instruction: str, *, headings: bool) -> Prompt:
    """The prompt's turns, with the instruction and any request for headings after the last."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if request := f"{instruction} {_HEADINGS_REQUEST if headings else ''}".strip():
        turns[-1] = {**turns[-1], "content": f"{turns[-1]['content']}\n\n{request}"}
    return turns


class Format:
    """One model's way to write a rationale and an answer.

    The prompt ends with the rationale's opening, so sampled text is always
    `rationale marker answer`, whether or not the chat template opens a think block itself.

    Args:
        chat: the policy's tokenizer and template.
        style: "think" (the model's own block), "headings", "plain" (an answer alone), or "auto":
            "think" where the template knows that block, else "headings".
        instruction: follows the question.
    """

    def __init__(self, chat: Chat, style: str = "auto", instruction: str = "") -> None:
        check_choice("policy.format", style, get_args(Style))
        self.chat, self.instruction = chat, instruction
        self._opens_think = chat.render("?", enable_thinking=False).rstrip().endswith("<think>")
        if style == "auto":
            style = "think" if "</think>" in str(chat.tokenizer.chat_template) else "headings"
        self.style = "think" if style == "plain" and self._opens_think else style
        self.marker, self._separator = {
            "think": ("</think>", "\n</think>\n\n"),
            "headings": ("Answer:", "\nAnswer:"),
            "plain": ("", ""),
        }[self.style]

    def encode_prompt(self, prompt: Prompt, limit: int) -> EncodedGroup:
        turns = instructed(prompt, self.instruction, headings=self.style == "headings")
        text = self.chat.render(turns, enable_thinking=self.style == "think")
        is_open = text.rstrip().endswith("<think>")
        if self.style == "think" and not is_open:
            text += "<think>\n"
        elif self.style == "headings":
            text += "\n</think>\n\nRationale:" if is_open else "Rationale:"
        ids = self.chat.encode(text)
        return EncodedGroup(self.chat.cut_prompt(ids, limit), [], int(len(ids) > limit))

    def encode_output(self, rationale: str, answer: str) -> list[int]:
        """What a policy would sample to say this, without the end token."""
        space = " " if self.style == "headings" else ""
        rationale, answer = self.chat.quote(rationale), self.chat.quote(answer)
        if self.style == "headings":  # A heading inside the rationale would end it there.
            rationale = rationale.replace(self.marker, self.marker.lower())
        before = f"{space}{rationale}" if self.marker and rationale else ""
        return self.chat.encode_continuations([f"{before}{self._separator}{space}{answer}"])[0]

    @functools.cached_property
    def separator_ids(self) -> tuple[int, ...]:
        """What the sampler writes when the rationale's budget runs out."""
        return tuple(self.chat.encode_continuations([self._separator])[0])

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text of each id. Control tokens, other than the marker, have none."""
        return [
            "" if i in self.chat.control_ids and piece.strip() != self.marker else piece
            for i, piece in enumerate(self.chat.pieces)
        ]

    def read(self, ids: Sequence[int], ended: bool) -> Output:
        """Splits sampled ids, less their end token, at the first marker."""
        text = self.chat.decode([i for i in ids if i < len(self.pieces) and self.pieces[i]])
        rationale, _, answer = text.partition(self.marker) if self.marker else ("", "", text)
        if self.style == "think":
            answer = answer.replace(self.marker, "")
        return Output(text, rationale.strip(), answer.strip(), bool(ended and answer.strip()))

    def marker_automaton(self, vocab_size: int) -> np.ndarray:
        """[state, id] -> state, where a state counts the marker's characters matched so far.

        It follows the text, not the ids, so it finds the marker however that was tokenised.
        The last state means "found", and is never left.
        """
        marker, found = self.marker, len(self.marker)

        def matched(text: str) -> int:
            if marker in text:
                return found
            return next(n for n in range(found - 1, -1, -1) if text.endswith(marker[:n]))

        pieces = (self.pieces + [""] * vocab_size)[:vocab_size]
        table = np.tile(np.array([matched(piece) for piece in pieces], np.int32), (found + 1, 1))
        for i, piece in enumerate(pieces):
            if piece[:1] in marker:  # No other piece can continue a match.
                table[:, i] = [matched(marker[:state] + piece) for state in range(found + 1)]
        table[found] = found
        return table
