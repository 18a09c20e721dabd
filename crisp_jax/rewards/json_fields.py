"""Takes the two fields out of sampled JSON on the device, as ids of their unescaped text.

A table says what each token adds to the object's strings, given how the token before it ended:
itself, or the respelled part of it that lies inside the quotes. Only the digits of a \\u escape,
which may span many tokens, are left to arithmetic.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from crisp_jax.rewards.split import Sections
from crisp_jax.sampling import json_output
from crisp_jax.sampling.automaton import Automaton
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.rollout import Completions

# How a token is read. `_DIGIT + n` awaits the n-th digit of a \u escape.
_THINKING, _OUTSIDE, _INSIDE, _ESCAPED, _DIGIT = range(5)
MODES = _DIGIT + 4
# A symbol is an id, or a string's end, or the n-th digit, of value v, as `_FIRST_DIGIT - 16 n - v`.
_STRING_END, _FIRST_DIGIT = -1, -2
_SYMBOLS_PER_TOKEN = 4  # The room for them. Text has about one, and what is past it is cut.


class FieldTables(NamedTuple):
    mode: Int[Array, " states"]
    finished: Bool[Array, " states"]
    answer_first: Bool[Array, " states"]
    start: Int[Array, "modes V"]  # Of a token's symbols.
    size: Int[Array, "modes V"]
    symbols: Int[Array, " S"]
    byte_ids: Int[Array, " 256"]  # -1 where the vocabulary lacks one.


def build_tables(format: Format, automaton: Automaton) -> FieldTables:
    machine, V = json_output.machine(thinks=format.thinks), len(automaton.kinds)
    modes = [_lex(_OUTSIDE, bytes(s for s in path if s < 256))[0] for path in machine.paths]
    mode = np.where(machine.thinks, _THINKING, modes)
    leads_on = ~machine.thinks[automaton.moves] & (automaton.moves != json_output.DEAD)
    start, count = np.zeros((2, MODES, V), np.int32)
    parts: dict[tuple[int, int], list[bytes | int]] = {}
    for own in range(MODES):
        for i in np.flatnonzero(leads_on[mode == own].any(0)[automaton.kinds]).tolist():
            text = format.spelling(i)
            if own == _INSIDE and not (b'"' in text or b"\\" in text):
                start[own, i], count[own, i] = i, 1  # The first V symbols are the ids themselves.
            else:
                parts[own, i] = _lex(own, text)[1]
    texts = sorted({part for row in parts.values() for part in row if isinstance(part, bytes)})
    spelled, symbols = dict(zip(texts, format.chat.spell(texts), strict=True)), list(range(V))
    for place, row in parts.items():
        start[place] = len(symbols)
        symbols += itertools.chain(*(spelled[p] if isinstance(p, bytes) else [p] for p in row))
        count[place] = len(symbols) - start[place]
    byte_ids = [format.chat.ids_by_spelling.get(bytes([byte]), -1) for byte in range(256)]
    by_state = mode, machine.finished, machine.answer_first
    return FieldTables._make([*by_state, start, count, np.array(symbols), np.array(byte_ids)])


def _lex(mode: int, text: bytes) -> tuple[int, list[bytes | int]]:
    """Returns the mode after a piece of valid output, and its string content and other symbols."""
    if mode == _THINKING:  # Only the token that closes the thinking is read.
        close = json_output.CLOSE.encode()
        mode, text = _OUTSIDE, text.partition(close if close in text else b">")[2]
    found: list[bytes | int] = []
    for char in text.decode("latin-1"):
        if mode == _OUTSIDE:
            mode = _INSIDE if char == '"' else _OUTSIDE
        elif mode >= _DIGIT:
            found.append(_FIRST_DIGIT - 16 * (mode - _DIGIT) - int(char, 16))
            mode = mode + 1 if mode + 1 < MODES else _INSIDE
        elif (mode, char) in ((_INSIDE, "\\"), (_ESCAPED, "u")):
            mode += 1
        elif (mode, char) == (_INSIDE, '"'):
            mode, found = _OUTSIDE, [*found, _STRING_END]
        else:
            byte = (json_output.ESCAPES[char] if mode == _ESCAPED else char).encode("latin-1")
            mode, last = _INSIDE, found[-1] if found else 0
            found = [*found[:-1], last + byte] if isinstance(last, bytes) else [*found, byte]
    return mode, found


def find_fields(rollout: Completions, automaton: Automaton, tables: FieldTables) -> Sections:
    """Returns the answer and the reasoning, without any think block. An invalid output has none."""
    (ids, length), (before, after) = rollout.responses, automaton.states(rollout.responses.ids)
    last = jnp.take_along_axis(after, jnp.maximum(length - 1, 0)[..., None], -1)
    mode, is_read = tables.mode[before], rollout.responses.mask & ~automaton.thinks[after]
    count = jnp.where(is_read, tables.size[mode, ids], 0)
    ends, place = jnp.cumsum(count, -1), jnp.arange(_SYMBOLS_PER_TOKEN * ids.shape[-1])

    def repeat(offsets: Array, counts: Array) -> Array:
        return jnp.repeat(offsets, counts, total_repeat_length=len(place))

    at = place + jax.vmap(jax.vmap(repeat))(tables.start[mode, ids] - (ends - count), count)
    symbols = jnp.where(place < ends[..., -1:], tables.symbols[at], _STRING_END)
    text = jnp.where(symbols <= _FIRST_DIGIT, _unescape(symbols, tables.byte_ids), symbols)
    string = jnp.cumsum(symbols == _STRING_END, -1)  # Key, value, key, value.
    first, second = ((string == number) & (text >= 0) for number in (1, 3))
    in_order = tables.answer_first[last]
    answer, reasoning = jnp.where(in_order, first, second), jnp.where(in_order, second, first)
    return Sections(jnp.maximum(text, 0), answer, reasoning, tables.finished[last[..., 0]])


def _unescape(symbols: Int[Array, "B G W"], byte_ids: Int[Array, " 256"]) -> Int[Array, "B G W"]:
    """Replaces an escape's n-th digit with the id of its character's n-th UTF-8 byte, or -1."""
    n, value = jnp.divmod(_FIRST_DIGIT - symbols, 16)
    from_here = sum(jnp.roll(value, -i, -1) << 4 * (3 - i) for i in range(4))
    unit = jnp.select([n == i for i in range(4)], [jnp.roll(from_here, i, -1) for i in range(4)])
    is_high, is_low = unit >> 10 == 0xD800 >> 10, unit >> 10 == 0xDC00 >> 10
    paired = 0x10000 + ((jnp.roll(unit, 4, -1) & 0x3FF) << 10) + (unit & 0x3FF)
    point = jnp.where(is_low, paired, unit)
    size = 1 + sum((point >= least).astype(int) for least in (0x80, 0x800, 0x10000))
    bits = point >> 6 * jnp.maximum(size - 1 - n, 0)
    leading = jnp.where(size == 1, point, (0xFF00 >> size) & 0xFF | bits)
    byte = jnp.where(n == 0, leading, 0x80 | bits & 0x3F)
    return jnp.where((n < size) & ~is_high, byte_ids[byte], -1)
