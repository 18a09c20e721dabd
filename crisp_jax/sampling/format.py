"""How a policy is asked for a rationale and then an answer, and how its output is read."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

import numpy as np

from crisp_jax.config.training import Style
from crisp_jax.models.chat import OWN_THINKING, Chat, EncodedGroup, Prompt
from crisp_jax.models.control_tokens import THINK_TAGS
from crisp_jax.models.cuts import as_turns, cut_to_fit
from crisp_jax.sampling import json_output
from crisp_jax.sampling.automaton import NEVER, Automaton, TokenRules, distances, over_tokens
from crisp_jax.sampling.thinking import USUAL_BLOCK, can_think, generation_prompt, own_block
from data_gen.common.errors import InputError, check_choice

_LAST_TURN = "SLOTFORTURN"
_REQUESTS = {
    "headings": 'Write your reasoning after "Rationale:", then your answer after "Answer:".',
    "json": 'Reply only in JSON, with the strings "answer" and "reasoning".',
}


class Output(NamedTuple):
    """One sampled response, as text.

    Attributes:
        text: all that was sampled, without control tokens.
        rationale: the reasoning that the model gave.
        answer: what it says to the user.
        valid: whether it has an answer in its format, and ended before the length limit.
    """

    text: str
    rationale: str
    answer: str
    valid: bool


def instructed(prompt: Prompt, instruction: str, style: str) -> Prompt:
    """Returns the prompt's turns, with the instruction and the style's request in the last."""
    turns = as_turns(prompt)
    if request := f"{instruction} {_REQUESTS.get(style, '')}".strip():
        turns[-1] = {**turns[-1], "content": f"{turns[-1]['content']}\n\n{request}"}
    return turns


class Format:
    """One model's way to write a rationale and an answer.

    The prompt ends with the rationale's opening, so sampled text is always
    `rationale marker answer`, whether or not the chat template opens a think block itself. In JSON
    the rationale is the object's "reasoning", and what comes before the marker stays hidden.

    Args:
        chat: the policy's tokenizer and template.
        style: "think" (the model's own block), "headings", "plain" (an answer alone), "json"
            (after a think block, where the model thinks), or "auto": "think" where it does,
            else "headings".
        instruction: follows the question.
    """

    def __init__(self, chat: Chat, style: str = "auto", instruction: str = "") -> None:
        check_choice("policy.format", style, get_args(Style))
        self.chat, self.instruction = chat, instruction
        self._opens_think = chat.render("?", enable_thinking=False).rstrip().endswith("<think>")
        if style == "auto":
            style = "think" if can_think(chat) else "headings"
        self.style = "think" if style == "plain" and self._opens_think else style
        self.thinks = self.style == "think" or (style == "json" and can_think(chat))
        self.marker, self._separator = "", ""
        block = own_block(chat)
        self._block, self._enables_thinking = block or USUAL_BLOCK, self.thinks and bool(block)
        if self.thinks:
            self.marker, self._separator = "</think>", self._block.closing
        elif style == "headings":
            self.marker, self._separator = "Answer:", "\nAnswer:"

    @property
    def fingerprint(self) -> tuple[str, ...]:
        return self.chat.fingerprint, self.style, self.instruction, self.marker

    def encode_prompt(self, prompt: Prompt, limit: int) -> EncodedGroup:
        """Returns the ids that ask for an output, cut to `limit` as `cut_to_fit` says."""

        def encode(turns: Prompt) -> list[int]:
            return self.chat.encode(self._prompt_text(turns))

        _, ids, is_cut = cut_to_fit(prompt, encode, limit, self.chat)
        return EncodedGroup(ids, [], int(is_cut))

    def encode_next(self, message: str, end_id: int) -> list[int]:
        """Returns what follows a turn's `end_id`: the user's message, up to the policy's next turn.

        If the policy ended on another token than the template's, the template's comes first.
        """
        turns = zip(("user", "assistant", "user"), ("?", _LAST_TURN, message), strict=True)
        text = self._prompt_text([{"role": role, "content": said} for role, said in turns])
        ids = self.chat.encode_continuations([text.partition(_LAST_TURN)[2]])[0]
        # Apertus's template ends a reply only if another turn follows, so its suffix is empty.
        closing = ids[: max(len(self.chat.reply_suffix), 1)]
        return ids[closing.index(end_id) + 1 :] if end_id in closing else ids

    def _prompt_text(self, prompt: Prompt) -> str:
        turns = instructed(prompt, self.instruction, self.style)
        text = generation_prompt(self.chat, turns, enable_thinking=self._enables_thinking)
        is_open = text.rstrip().endswith("<think>")
        if self.thinks and not is_open:
            text += self._block.opening
        elif self.style == "headings":
            text += "\n</think>\n\nRationale:" if is_open else "Rationale:"
        return text

    def encode_output(self, rationale: str, answer: str) -> list[int]:
        """Returns the ids that a policy would sample to say this, without the end token.

        An answer that opens with a think block is kept as written, if the style and the model's
        tags allow that. Otherwise its thought serves as the rationale.
        """
        if own := OWN_THINKING.match(answer):
            thought, answer = self.chat.quote(own[1]), self.chat.quote(answer[own.end() :])
            if self.style == "plain" or (self.style == "think" and self._block is USUAL_BLOCK):
                # Under "think", the prompt has opened the block.
                opening = thought.removeprefix("\n") if self.thinks else f"<think>{thought}"
                return self.chat.encode_continuations([f"{opening}</think>{answer}"])[0]
            rationale, answer = rationale or thought.strip(), answer.strip()
        space = " " if self.style == "headings" else ""
        rationale, answer = self.chat.quote(rationale), self.chat.quote(answer)
        if self.style == "headings":  # A heading inside the rationale would end it there.
            rationale = rationale.replace(self.marker, self.marker.lower())
        elif self.style == "json":
            rationale, answer = "", json_output.write(answer, rationale)
        before = f"{space}{rationale}" if self.marker and rationale else ""
        return self.chat.encode_continuations([f"{before}{self._separator}{space}{answer}"])[0]

    @functools.cached_property
    def separator_ids(self) -> tuple[int, ...]:
        """The ids that the sampler writes when the rationale's budget runs out."""
        return tuple(self.chat.encode_continuations([self._separator])[0])

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text of each id. Control tokens, other than the marker, have none."""
        pieces = list(self.chat.pieces)
        for i in self.chat.control_ids:
            tag = self._think_tags.get(i, "")
            pieces[i] = tag if tag.strip() == self.marker else ""
        return pieces

    @functools.cached_property
    def _think_tags(self) -> dict[int, str]:
        """The control tokens that open or close a think block, each spelled in the usual way."""
        texts = {i: self.chat.pieces[i] for i in self.chat.control_ids}
        usual = {i: self._with_usual_tags(text) for i, text in texts.items()}
        return {i: text for i, text in usual.items() if text.strip() in THINK_TAGS}

    def _with_usual_tags(self, text: str) -> str:
        opened = text.replace(self._block.opening_tag, USUAL_BLOCK.opening_tag)
        return opened.replace(self._block.closing_tag, USUAL_BLOCK.closing_tag)

    def read(self, ids: Sequence[int], ended: bool) -> Output:
        """Returns the output that these ids spell. They must not include the end token."""
        if self.style == "json":
            return self._read_json(ids, ended)
        tags, kept = self._think_tags, [i for i in ids if i < len(self.pieces) and self.pieces[i]]
        text = "".join(
            "".join(tags[i] for i in run) if is_tag else self.chat.decode(list(run))
            for is_tag, run in itertools.groupby(kept, tags.__contains__)
        )
        rationale, _, answer = text.partition(self.marker) if self.marker else ("", "", text)
        if self.style == "think":
            answer = answer.replace(self.marker, "")
        return Output(text, rationale.strip(), answer.strip(), bool(ended and answer.strip()))

    def _read_json(self, ids: Sequence[int], ended: bool) -> Output:
        spellings = [self.spelling(i) for i in ids]
        text = b"".join(spellings)
        fields = json_output.parse(text, thinks=self.thinks) if ended and all(spellings) else None
        answer, reasoning = fields or ("", "")
        return Output(text.decode(errors="replace"), reasoning, answer, fields is not None)

    def spelling(self, i: int) -> bytes:
        """Returns a token's bytes. Unknown ids, and control tokens but think tags, have none."""
        if i in self.chat.control_ids:
            return self._think_tags.get(i, "").encode()
        return self.chat.spellings[i] if i < len(self.chat.spellings) else b""

    def automaton(
        self, vocab_size: int, end_ids: Collection[int] = (), *, constrain: bool = False
    ) -> Automaton:
        """Returns an automaton that finds the marker. For JSON, it also decides validity.

        With `constrain`, a JSON automaton also gets the table that masks invalid tokens.
        """
        if self.style != "json":
            return Automaton.for_marker(self._marker_moves(vocab_size))
        machine = json_output.machine(thinks=self.thinks)
        tokens = [
            (json_output.END,) if i in end_ids else self.spelling(i) or (json_output.CONTROL,)
            for i in range(vocab_size)
        ]
        kinds, moves = over_tokens(machine.moves, tokens)
        to_finish = distances(moves, machine.finished)[moves][:, kinds] if constrain else None
        return Automaton(kinds, moves, machine.thinks, to_finish)  # type: ignore[arg-type]

    def token_rules(
        self, vocab_size: int, end_ids: Sequence[int], suppressed_ids: Sequence[int] = ()
    ) -> TokenRules:
        """Returns what the sampler needs to write in this format, constrained or not."""
        automaton = self.automaton(vocab_size, end_ids, constrain=True)
        return TokenRules(end_ids, self.separator_ids, automaton, suppressed_ids)

    def check_room(self, automaton: Automaton, max_tokens: int, rationale_budget: int) -> None:
        """Refuses a limit within which a constrained policy can't write any valid output."""
        if automaton.min_tokens_to_finish is None:
            return
        forced = self.separator_ids if rationale_budget else ()
        state = functools.reduce(automaton.after, np.array(forced, int), 0)  # type: ignore[arg-type]
        shortest = automaton.shortest_output(state)
        if shortest > NEVER:
            raise InputError(
                f"The tokenizer of {self.chat.tokenizer.name_or_path} can't write JSON. Choose "
                "another policy.format."
            )
        if (least := shortest + (rationale_budget + len(forced) if forced else 0)) > max_tokens:
            raise InputError(
                f"No valid output fits in {max_tokens} tokens. Raise policy.max_response_length "
                f"(the sampler's max_tokens) to {least} or more."
            )

    def _marker_moves(self, vocab_size: int) -> np.ndarray:
        """Returns the next state for each state and id, in a search for the marker.

        A state counts the marker's characters that are matched so far. The last is never left.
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
