"""A tokenizer with its chat template, which gives exactly the token ids that transformers does."""

import functools
import hashlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from crisp_jax.models.control_tokens import THINK_TAGS, control_tokens
from crisp_jax.models.cuts import Prompt, as_turns, cut_to_fit
from data_gen.common.errors import InputError

OWN_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_PLACEHOLDER = "SLOTFORTEXT"
_log = logging.getLogger(__name__)


class EncodedGroup(NamedTuple):
    """The token ids of a prompt and its responses. `cut` counts the truncated ones among them."""

    prompt: list[int]
    responses: list[list[int]]
    cut: int = 0


class Chat:
    """Wraps a transformers tokenizer, so that a message's text never becomes a control token.

    An exchange is a prompt with a finished reply. A long prompt is truncated by `cut_to_fit`. A
    long response loses its last tokens, but keeps the end-of-turn marker.

    Args:
        tokenizer: a tokenizer that has a chat template.
        context: the model's context length.
        vocab_size: the model's number of embeddings. A token beyond them is refused.
        pad_id: a classifier's padding token. transformers scores the last token that isn't padding,
            so an exchange stops there, even if its template ends on this token.
        thinks: whether the model was trained to reason in a think block, whatever its template.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        context: int = sys.maxsize,
        vocab_size: int = sys.maxsize,
        pad_id: int | None = None,
        thinks: bool = False,
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. To train it, give one as in "
                "--config.policy.chat_template=plain. Otherwise put a chat_template.jinja in its "
                "folder."
            )
        self.tokenizer, self.name = tokenizer, str(tokenizer.name_or_path)
        self.context, self._vocab_size, self._pad_id = context, vocab_size, pad_id
        self.was_trained_to_think, self._has_checked_system = thinks, False
        controls = control_tokens(tokenizer)
        self.control_ids = frozenset(controls)
        markers = {*controls.values(), *THINK_TAGS}
        self._markers = re.compile("|".join(map(re.escape, sorted(markers))))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides a text's token ids."""
        tokenizer = self.tokenizer
        rules = (
            tokenizer.backend_tokenizer.to_str()
            if tokenizer.is_fast
            else sorted(tokenizer.get_vocab().items())
        )
        named = sorted(tokenizer.special_tokens_map.items())
        parts = rules, tokenizer.chat_template, named, self.context, self.reply_suffix
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """Returns the ids of trusted text, such as a template's. Its control tokens count."""
        return self._encode_all([text])[0]

    def encode_templated(self, text: str, add_special_tokens: bool) -> list[int]:
        """Returns the ids that a classifier reads of an exchange whose template is applied."""
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return self._without_padding(ids["input_ids"])

    def _encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        if (last := max(max(row, default=0) for row in rows)) >= self._vocab_size:
            raise InputError(
                f"{self.name} has weights for {self._vocab_size} tokens, and none for "
                f"{self.tokenizer.convert_ids_to_tokens(last)!r}, which its tokenizer or template "
                "writes. Put the model's own tokenizer in its folder, or give the token an "
                "embedding with transformers' resize_token_embeddings."
            )
        return rows

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of texts in mid-sequence, without SentencePiece's leading space."""
        anchor = self.encode("1")
        rows = self._encode_all(["1", *(f"1{text}" for text in texts)])
        return [
            row[len(anchor) :] if row[: len(anchor)] == anchor else self.encode(text)
            for text, row in zip(texts, rows[1:], strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some token ids, control tokens included."""
        words = self._misread_words
        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        return "".join(
            "".join(words[i] for i in run) if is_word else decode(list(run))
            for is_word, run in itertools.groupby(map(int, ids), lambda i: i in words)
        )

    @functools.cached_property
    def _misread_words(self) -> dict[int, str]:
        """Added words such as "señor", whose letters a byte-level decoder takes for bytes."""
        added = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items()}
        return {
            i: word
            for i, word in added.items()
            if not (word.isascii() or "▁" in word or word in self.tokenizer.decode([i]))
        }

    def last_tokens(self, text: str, count: int) -> str:
        """Returns the end of `text` that takes about `count` tokens."""
        ids = self.encode(self.quote(text))
        if count >= len(ids):
            return text
        size = len(self.decode(ids[len(ids) - count :]).lstrip("\ufffd"))
        return text[max(len(text) - size, 0) :]

    def quote(self, text: str) -> str:
        """Returns `text` with a zero-width space inside each control token that it spells out."""
        return self._markers.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each token id adds in the middle of a sequence."""
        anchor = self.encode("1")
        skip = len(self.tokenizer.decode(anchor))
        rows = [[*anchor, i] for i in range(max(self.tokenizer.get_vocab().values()) + 1)]
        texts = self.tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        return [self._misread_words.get(i, text[skip:]) for i, text in enumerate(texts)]

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """The bytes of each token id. Unlike `pieces`, these can be part of a character."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {char: byte for byte, char in bytes_to_unicode().items()}

        def spelling(i: int, piece: str) -> bytes:
            token = self.tokenizer.convert_ids_to_tokens(i) if "\ufffd" in piece else ""
            if re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's fallback to bytes.
                return bytes.fromhex(token[3:5])
            is_byte_level = token and byte_of.keys() >= set(token)
            return bytes(byte_of[char] for char in token) if is_byte_level else piece.encode()

        return [spelling(i, piece) for i, piece in enumerate(self.pieces)]

    @functools.cached_property
    def ids_by_spelling(self) -> dict[bytes, int]:
        spellings = enumerate(self.spellings)
        return {text: i for i, text in spellings if text and i not in self.control_ids}

    def spell(self, texts: Sequence[bytes]) -> list[list[int]]:
        """Returns the ids of UTF-8 texts that continue a sequence, with control tokens quoted.

        A text that holds part of a character is matched greedily, longest token first.
        """

        def greedily(text: bytes) -> list[int]:
            if not text:
                return []
            known = self.ids_by_spelling
            size = next((n for n in range(len(text), 0, -1) if text[:n] in known), 0)
            return ([known[text[:size]]] if size else []) + greedily(text[size or 1 :])

        decoded = [text.decode(errors="replace") for text in texts]
        rows = self.encode_continuations([self.quote(text) for text in decoded])
        parts = zip(texts, decoded, rows, strict=True)
        return [row if text == whole.encode() else greedily(text) for text, whole, row in parts]

    def render(self, prompt: Prompt, reply: str | None = None, **options: Any) -> str:
        """Returns the templated text of an exchange, or with no reply, the generation prompt."""
        turns = as_turns(prompt)
        if reply is not None:
            turns.append({"role": "assistant", "content": reply})
        quoted = [self._quoted_turn(turn) for turn in turns]
        try:
            return self.tokenizer.apply_chat_template(
                quoted, tokenize=False, add_generation_prompt=reply is None, **options
            )
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} fails ({error}) on the roles "
                f"{', '.join(turn['role'] for turn in turns)}, in the conversation that starts "
                f"{turns[0]['content'][:60]!r}. Change that conversation, or the template."
            ) from error

    def _quoted_turn(self, turn: Mapping[str, str]) -> dict[str, str]:
        """Returns a quoted turn.

        A think block that opens a reply keeps its tags for the template.
        """
        role, text = turn["role"], turn["content"]
        if role == "assistant" and (own := OWN_THINKING.match(text)):
            thought, answer = self.quote(own[1]), self.quote(text[own.end() :])
            return {"role": role, "content": f"{text[: own.start(1)]}{thought}</think>{answer}"}
        return {"role": role, "content": self.quote(text)}

    @functools.cached_property
    def reply_suffix(self) -> list[int]:
        """The ids that the template writes after a reply."""
        text = self.render("?", _PLACEHOLDER).rpartition(_PLACEHOLDER)[2]
        return self._without_padding(self.encode_continuations([text])[0])

    def _without_padding(self, ids: list[int]) -> list[int]:
        while ids and ids[-1] == self._pad_id:
            ids = ids[:-1]
        return ids

    @property
    def reply_gap(self) -> str:
        """The spaces that the template writes before a reply, which join its first token."""
        return self.before_reply[len(self.before_reply.rstrip(" ")) :]

    @functools.cached_property
    def before_reply(self) -> str:
        """The text of a finished exchange, up to its reply."""
        return self.render("?", _PLACEHOLDER).rpartition(_PLACEHOLDER)[0]

    def scoring_prompt(self, prompt: Prompt) -> list[int]:
        """Returns the ids of a finished exchange, up to where its reply starts.

        This is not the generation prompt: Qwen3's template puts an empty think block before a
        finished reply, and R1's puts `<think>` only before one to come.
        """
        # Cut from a whole exchange, because text that stops before a reply may tokenise otherwise.
        return self._exchanges(prompt, ["a"])[0][: -self._shortest_reply_length]

    def _exchanges(self, prompt: Prompt, replies: Sequence[str]) -> list[list[int]]:
        if not self._has_checked_system and any(t["role"] == "system" for t in as_turns(prompt)):
            self._has_checked_system = True
            self._warn_if_system_is_dropped()
        rows = self._encode_all([self.render(prompt, reply) for reply in replies])
        return [self._without_padding(ids) for ids in rows]

    def _warn_if_system_is_dropped(self) -> None:
        """Some of Mistral's templates write the system turn only in a generation prompt."""
        turns = [{"role": "system", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}]
        if _PLACEHOLDER not in self.render(turns, "a"):
            _log.warning(
                "The chat template of %s leaves the system turn out of a finished exchange, here "
                "as in transformers. Move its text into the user's turn, or use another template.",
                self.name,
            )

    @functools.cached_property
    def _shortest_reply_length(self) -> int:
        return len(self.encode_continuations([f"{self.reply_gap}a"])[0] + self.reply_suffix)

    def encode_exchanges(
        self, prompt: Prompt, replies: Sequence[str], max_prompt: int, max_response: int
    ) -> EncodedGroup:
        """Returns the ids that a scorer reads, truncated to `max_prompt` and `max_response`.

        Without truncation, the prompt followed by a response is `apply_chat_template`'s output.
        """
        group, cut = self._whole_exchanges(prompt, replies), 0
        if len(group.prompt) > max_prompt:
            turns, _, cut = cut_to_fit(prompt, self.scoring_prompt, max_prompt, self)
            group = self._whole_exchanges(turns, replies)
        cut += sum(len(ids) > max_response for ids in group.responses)
        responses = [self.cut_reply(ids, max_response) for ids in group.responses]
        return EncodedGroup(group.prompt, responses, cut)

    def encode_in_context(self, prompt: Prompt, replies: Sequence[str]) -> list[EncodedGroup]:
        """Returns one group of whole exchanges, or a group for each reply if any is too long.

        An exchange that exceeds the context is truncated first in its prompt, down to
        `least_prompt` tokens, and then at the end of its reply. So a reply's ids never depend on
        the other replies.
        """
        group = self._whole_exchanges(prompt, replies)
        if len(group.prompt) + max(map(len, group.responses), default=0) <= self.context:
            return [group]
        if len(replies) != 1:
            return [own for text in replies for own in self.encode_in_context(prompt, [text])]
        limit = max(self.context - len(group.responses[0]), self.least_prompt)
        turns = cut_to_fit(prompt, self.scoring_prompt, limit, self).turns
        shared, (response,), _ = self._whole_exchanges(turns, replies)
        return [EncodedGroup(shared, [self.cut_reply(response, self.context - len(shared))], 1)]

    @property
    def least_prompt(self) -> int:
        """The number of tokens that a prompt may always keep, however long the reply is."""
        return self.context // 4

    def _whole_exchanges(self, prompt: Prompt, replies: Sequence[str]) -> EncodedGroup:
        shortest, *wholes = self._exchanges(prompt, ["a", *replies])
        shared = list(os.path.commonprefix([shortest[: -self._shortest_reply_length], *wholes]))
        shared = shared[: min(map(len, wholes), default=len(shared) + 1) - 1]
        return EncodedGroup(shared, [whole[len(shared) :] for whole in wholes])

    def encode_replies(self, replies: Sequence[str]) -> list[list[int]]:
        """Returns the ids that follow a `scoring_prompt`, for replies with no outer whitespace."""
        rows = self.encode_continuations([self.reply_gap + self.quote(text) for text in replies])
        return [ids + self.reply_suffix for ids in rows]

    def cut_reply(self, ids: list[int], limit: int) -> list[int]:
        """Returns a reply's first ids and its end marker, at most `limit` in all."""
        room = limit - len(self.reply_suffix)
        if room < 1:
            raise InputError(
                f"A max_response_length of {limit} leaves no room beside the end marker. "
                f"Raise it to {len(self.reply_suffix) + 1} or more."
            )
        return ids if len(ids) <= limit else ids[:room] + self.reply_suffix
