"""Cuts sampled ids into rationale and answer on the device, and rewrites them for a scorer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from crisp_jax.data.tokens import Tokens
from crisp_jax.models.chat import Chat
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.rollout import Rollout

_NONE = -1
_EDGE = 4  # The most tokens that a token may become when the space at its edge is trimmed.


class IdMap(NamedTuple):
    """What each of the policy's ids is to one scorer.

    Control tokens map to nothing, so a policy can't forge a turn in the scorer's input.
    """

    ids: Int[Array, " V"]
    visible: Bool[Array, " V"]  # Whether a token is more than white space.
    as_first: Int[Array, "V edge"]  # " Bow" opens a reply as "Bow", as it did in training.
    as_last: Int[Array, "V edge"]
    suffix: Int[Array, " S"]  # The end of the scorer's template.


def build_id_map(policy: Format, scorer: Chat, vocab_size: int) -> IdMap | None:
    """None if the scorer lacks any of the policy's text tokens: the host must then retokenise."""
    theirs = scorer.tokenizer.get_vocab()
    ids = np.full(vocab_size, _NONE, np.int32)
    for token, i in policy.chat.tokenizer.get_vocab().items():
        if i < vocab_size and i not in policy.chat.control_ids:
            if token not in theirs:
                return None
            ids[i] = _NONE if theirs[token] in scorer.control_ids else theirs[token]
    pieces = {i: piece for i, piece in enumerate(policy.pieces[:vocab_size]) if ids[i] != _NONE}

    def respelled(texts: dict[int, str]) -> np.ndarray:
        table = np.full((vocab_size, _EDGE), _NONE, np.int32)
        table[:, 0] = ids
        # U+FFFD stands for part of a character, which has no text to encode.
        changed = [i for i, text in texts.items() if text != pieces[i] and "\ufffd" not in text]
        rows = scorer.encode_continuations([scorer.quote(texts[i]) for i in changed])
        for i, row in zip(changed, rows, strict=True):
            if len(row) <= _EDGE:
                table[i] = row + [_NONE] * (_EDGE - len(row))
        return table

    visible = np.zeros(vocab_size, bool)
    visible[[i for i, piece in pieces.items() if piece.strip()]] = True
    as_first = respelled({i: scorer.reply_gap + piece.lstrip() for i, piece in pieces.items()})
    as_last = respelled({i: piece.rstrip() for i, piece in pieces.items()})
    return IdMap(ids, visible, as_first, as_last, np.array(scorer.reply_suffix, np.int32))  # type: ignore[arg-type]


def find_sections(
    rollout: Rollout, automaton: Int[Array, "states V"]
) -> tuple[Bool[Array, "B G R"], Bool[Array, "B G R"]]:
    """Masks of the tokens before the first marker, and after it up to the end token.

    Only sampled ids are searched, so a marker in the prompt's instructions is never matched.
    """
    ids, length = rollout.responses
    place, found = jnp.arange(ids.shape[-1]), len(automaton) - 1
    body = place < (length - rollout.ended)[..., None]

    def advance(state: Array, tokens: Array) -> tuple[Array, tuple[Array, Array]]:
        after = automaton[state, tokens]
        return after, (state, after)

    _, states = jax.lax.scan(advance, jnp.zeros_like(length), jnp.moveaxis(ids, -1, 0))
    before, after = (jnp.moveaxis(x, 0, -1) for x in states)
    answer = body & (before == found)
    # The marker starts at the last token before the answer that owes nothing to earlier ones.
    start = jnp.max(place * ((before < found) & (after == automaton[0, ids])), -1, keepdims=True)
    has_marker = (body & (after == found)).any(-1, keepdims=True)
    return body & (~has_marker | (place < start)), answer


def as_reply(
    ids: Int[Array, "B G R"], section: Bool[Array, "B G R"], id_map: IdMap, width: int
) -> Tokens:
    """A section as the scorer's reply: trimmed, cut to `width`, and closed by the template."""
    place = jnp.arange(ids.shape[-1])
    visible = section & id_map.visible[ids]
    first = jnp.min(jnp.where(visible, place, len(place)), -1, keepdims=True)
    last = jnp.max(jnp.where(visible, place, -1), -1, keepdims=True)

    def edge(table: Array, at: Array, present: Array) -> Array:
        token = jnp.sum(ids * (place == at), -1)
        return jnp.where(present, table[token], _NONE)

    text = jnp.concatenate(
        [
            edge(id_map.as_first, first, first <= last),
            jnp.where((first < place) & (place < last), id_map.ids[ids], _NONE),
            edge(id_map.as_last, last, first < last),
        ],
        axis=-1,
    )
    text = jnp.where(jnp.cumsum(text != _NONE, -1) <= width - len(id_map.suffix), text, _NONE)
    suffix = jnp.broadcast_to(id_map.suffix, (*ids.shape[:-1], len(id_map.suffix)))
    reply = jnp.concatenate([text, suffix], axis=-1)
    _, packed = jax.lax.sort_key_val(reply == _NONE, reply, is_stable=True)
    return Tokens(jnp.maximum(packed[..., :width], 0), (reply != _NONE).sum(-1))
