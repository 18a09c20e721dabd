"""A tokenizer with its chat template: text in, exactly transformers' ids out."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from data_gen.common.errors import InputError

Prompt = str | Sequence[Mapping[str, str]]
_SLOT = "SLOTFORTEXT"


class EncodedGroup(NamedTuple):
    """A prompt and its responses as ids, and how many of them were cut to fit."""

    prompt: list[int]
    responses: list[list[int]]
    cut: int = 0


class Chat:
    """Wraps a transformers tokenizer. Text never turns into a control token.

    The cutting rule: a long prompt loses the start of its first message, which keeps the
    template's opening and the question. A long response loses its end, but not the end marker.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. To train it, give one as in "
                "--config.policy.chat_template=plain. Otherwise put a chat_template.jinja in its "
                "folder."
            )
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.control_ids = frozenset(i for i, token in added.items() if token.content.strip())
        # Templates also act on the think tags, even where those are not tokens of their own.
        markers = {added[i].content for i in self.control_ids} | {"<think>", "</think>"}
        self._markers = re.compile("|".join(map(re.escape, sorted(markers))))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that decides a text's ids."""
        words = self.tokenizer
        rules = (
            words.backend_tokenizer.to_str() if words.is_fast else sorted(words.get_vocab().items())
        )
        parts = rules, words.chat_template, words.special_tokens_map
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """The ids of text that we wrote, in which control tokens count."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for the middle of a sequence, where SentencePiece must not add its space."""
        anchor = self.encode("1")
        rows = self.tokenizer(["1", *(f"1{text}" for text in texts)], add_special_tokens=False)
        return [
            row[len(anchor) :] if row[: len(anchor)] == anchor else self.encode(text)
            for text, row in zip(texts, rows["input_ids"][1:], strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def quote(self, text: str) -> str:
        """Breaks each control token that `text` spells out, with a zero-width space."""
        return self._markers.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each id adds in the middle of a sequence."""
        anchor = self.encode("1")
        skip = len(self.tokenizer.decode(anchor))
        rows = [[*anchor, i] for i in range(max(self.tokenizer.get_vocab().values()) + 1)]
        texts = self.tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        return [text[skip:] for text in texts]

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """`pieces` as bytes, which can also say what part of a character a token holds."""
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
        """`encode_continuations` for quoted bytes. Broken characters take the longest tokens."""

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
        """The templated exchange; with no reply, the text that asks for one."""
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if reply is not None:
            turns.append({"role": "assistant", "content": reply})
        quoted = [{"role": turn["role"], "content": self.quote(turn["content"])} for turn in turns]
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

    @functools.cached_property
    def reply_suffix(self) -> list[int]:
        """The ids that the template writes after a reply."""
        return self.encode_continuations([self.render("?", _SLOT).rpartition(_SLOT)[2]])[0]

    @functools.cached_property
    def reply_gap(self) -> str:
        """The spaces that the template writes before a reply, which join its first token."""
        before = self.render("?", _SLOT).rpartition(_SLOT)[0]
        return before[len(before.rstrip(" ")) :]

    @functools.cached_property
    def _opening_length(self) -> int:
        return len(self.encode(self.render(_SLOT).partition(_SLOT)[0]))

    def cut_prompt(self, ids: list[int], limit: int) -> list[int]:
        if len(ids) <= limit:
            return ids
        opening = self._opening_length
        if limit < opening + 16:
            raise InputError(
                f"A max_prompt_length of {limit} leaves no room beside the chat template. "
                f"Raise it to {opening + 16} or more."
            )
        return ids[:opening] + ids[opening - limit :]

    def scoring_prompt(self, prompt: Prompt) -> list[int]:
        """The ids of a finished exchange up to its reply.

        This is not the generation prompt: Qwen3's template puts an empty think block before a
        finished reply, and R1's puts `<think>` only before one to come.
        """
        # Cut from a whole exchange, because text that stops before a reply may tokenise otherwise.
        return self.encode(self.render(prompt, "a"))[: -self._shortest_reply]

    @functools.cached_property
    def _shortest_reply(self) -> int:
        return len(self.encode_continuations([f"{self.reply_gap}a"])[0] + self.reply_suffix)

    def encode_exchanges(
        self, prompt: Prompt, replies: Sequence[str], max_prompt: int, max_response: int
    ) -> EncodedGroup:
        """Exchanges for a scorer. Uncut, prompt + response is `apply_chat_template`'s output."""
        texts = [self.render(prompt, reply) for reply in ("a", *replies)]
        how = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        shortest, *wholes = self.tokenizer(texts, **how)["input_ids"]
        shared = list(os.path.commonprefix([shortest[: -self._shortest_reply], *wholes]))
        shared = shared[: min(map(len, wholes), default=len(shared) + 1) - 1]
        responses = [whole[len(shared) :] for whole in wholes]
        cut = (len(shared) > max_prompt) + sum(len(ids) > max_response for ids in responses)
        responses = [self._cut_reply(ids, max_response) for ids in responses]
        return EncodedGroup(self.cut_prompt(shared, max_prompt), responses, cut)

    def encode_replies(self, replies: Sequence[str], limit: int) -> list[list[int]]:
        """Trimmed replies, as they follow any `scoring_prompt`."""
        rows = self.encode_continuations([self.reply_gap + self.quote(text) for text in replies])
        return [self._cut_reply(ids + self.reply_suffix, limit) for ids in rows]

    def _cut_reply(self, ids: list[int], limit: int) -> list[int]:
        room = limit - len(self.reply_suffix)
        if room < 1:
            raise InputError(
                f"A max_response_length of {limit} leaves no room beside the end marker. "
                f"Raise it to {len(self.reply_suffix) + 1} or more."
            )
        return ids if len(ids) <= limit else ids[:room] + self.reply_suffix
