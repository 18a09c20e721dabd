"""Packed attention on the splash kernel for TPUs, with its fused backward pass.

Tokamax's version has a grid of only the blocks that are needed. JAX's steps through the others too,
and is used where Tokamax is not installed, as on Python 3.11.

The kernel's mask can depend only on one integer and one segment id per query, and on a key's index
and segment id. A pack needs more, so there are two lists of keys. A token finds its own prompt or
response in the second, and a response finds its prompt in the first. The blocks to skip are
computed from the pack, so no T × T mask exists.

Under a window W, a response sees only the end of its prompt. In a group of more than W tokens, the
first list has those keys in a ring over the group's first W places, with the last just before a
multiple of W. A key's index then tells how far it is from the prompt's end.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from crisp_jax.models.kernels.softmax import ATTENTION_OUTPUT, MASKED
from crisp_jax.models.pack import PADDING, Spans
from data_gen.common.errors import InputError

_BITS = 16  # The two ends of a query's own range share an int32.
_UNSEEN = 2 * PADDING - 1


class Row(NamedTuple):
    """One row of a pack. Its spans have any window applied."""

    spans: Spans
    group: Int[Array, " T"]
    in_response: Bool[Array, " T"]


class Mask(NamedTuple):
    """A row's mask, as the kernel takes it."""

    needed: Bool[Array, "T/block 2T/block"]  # The blocks of keys that each block of queries sees.
    code: Int[Array, " T"]  # Each query's own range. Its ends are swapped if it reads a ring.
    segments: tuple[Int[Array, " T"], Int[Array, " 2T"]]
    first_list: Int[Array, " T"]  # The token whose key is at each place.

    @classmethod
    def of(cls, row: Row, block: int, window: int = 0, slides: ArrayLike = True) -> "Mask":
        (start, prompt_start, prompt_end), group, in_response = row
        T, indices = len(group), jnp.arange(len(group))
        firsts = jnp.arange(0, 2 * T, block)

        def touches(start: Array, end: Array) -> Array:
            return jnp.maximum(start[:, None], firsts) < jnp.minimum(end[:, None], firsts + block)

        own, in_prompt = touches(start + T, indices + 1 + T), (group != PADDING) & ~in_response
        code, first_list, is_listed = (indices + 1) | (start << _BITS), indices, in_prompt
        in_first = touches(prompt_start, prompt_end)
        if window:
            begin, end = _run_of(group)
            after_prompt = _run_of(2 * group + in_response)[1][begin]
            has_ring = slides & (end - begin > window) & (group != PADDING)
            code = jnp.where(has_ring, start | ((indices + 1) << _BITS), code)
            in_ring = after_prompt - window + indices % window
            is_in_ring = (indices < begin + window) & (in_ring >= begin)
            is_listed = jnp.where(has_ring, is_in_ring, in_prompt)
            first_list = jnp.where(has_ring & is_in_ring, in_ring, indices)
            last = begin - begin % window + window
            first = last - (prompt_end - prompt_start)
            ring = touches(jnp.maximum(first, begin), last) | touches(
                first + window, begin + window
            )
            in_first = jnp.where(has_ring[:, None], ring, in_first)
        queries = 2 * group + in_response
        keys = jnp.concatenate([jnp.where(is_listed, 2 * group + 1, _UNSEEN), queries])
        needed = (own | in_first).reshape(T // block, block, -1).any(1)
        return cls(needed, code, (queries, keys), first_list)


def splash_attention(
    q: Float[Array, "T H K"],
    k: Float[Array, "T Hkv K"],
    v: Float[Array, "T Hkv K"],
    row: Row,
    window: int = 0,
    slides: ArrayLike = True,
    *,
    interpret: Any,
    cap: float = 0.0,
) -> Float[Array, "T H K"]:
    """Returns attention's output for one row. `q` must already be scaled.

    `interpret` runs the kernel in Pallas's interpreter, for tests without a TPU.
    """
    T, _, K = q.shape
    block = block_size(T, K)
    indices = jnp.arange(T + -T % block)
    if len(indices) >= 1 << _BITS:
        raise InputError(
            f"A row of {T} tokens is past the splash kernel's {(1 << _BITS) - block}. Lower "
            "max_response_length, or set --config.runtime.attention=plain."
        )

    def padded(x: Array, value: int = 0) -> Array:
        widths = [(0, len(indices) - T)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=value)

    spans = Spans(*map(padded, row.spans))
    spans = spans._replace(start=jnp.where(indices < T, spans.start, indices))
    row = Row(spans, padded(row.group, PADDING), padded(row.in_response))
    mask = Mask.of(row, block, window, slides)
    make_kernel = _tokamax_kernel if has_tokamax() else _jax_kernel
    kernel = make_kernel(mask.needed, mask.code, block, window, cap, interpret)
    q, k, v = map(padded, (q, k, v))
    k, v = (jnp.concatenate([x[mask.first_list] if window else x, x]) for x in (k, v))
    output = kernel(*(x.swapaxes(0, 1) for x in (q, k, v)), mask.segments)
    return output.swapaxes(0, 1)[:T]


def has_tokamax() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def block_size(tokens: int, head_size: int) -> int:
    """Returns the tokens of a block. The widest heads' must still fit in the core's memory."""
    return 128 if tokens < 2048 else 256 if head_size > 256 else 512


def _run_of(x: Int[Array, " T"]) -> tuple[Array, Array]:
    """Returns where each value's run of equal ones begins, and where it ends."""
    indices, differs = jnp.arange(len(x)), x != jnp.roll(x, 1)
    ends = jnp.where(jnp.roll(differs, -1), indices + 1, len(x))
    return jax.lax.cummax(jnp.where(differs, indices, 0)), jax.lax.cummin(ends, reverse=True)


def _tokamax_kernel(
    needed: Array, code: Array, block: int, window: int, cap: float, interpret: Any
) -> Callable:
    # Its public function takes no mask that is computed in the kernel. setup.py pins the version.
    from tokamax._src.ops.splash_attention import base
    from tokamax._src.ops.splash_attention import splash_attention_kernel as splash
    from tokamax._src.ops.splash_attention.splash_attention_mask_info import MaskInfo

    config = splash.SplashConfig(
        *[block] * 6,
        residual_checkpoint_name=ATTENTION_OUTPUT,
        attn_logits_soft_cap=cap or None,
        interpret=interpret,
    )
    kernel = splash.SplashAttentionKernel(
        *(
            MaskInfo(None, None, None, blocks.ravel().astype(jnp.int8), None, None, code)
            for blocks in (needed, needed.T)
        ),
        config=config,
        mask_function=_mask_function(len(code), window),
        mask_value=MASKED,
        is_mqa=False,
        save_residuals=False,
        fwd_mask_sparsity=1.0,
        dkv_mask_sparsity=1.0,
    )
    return lambda q, k, v, segments: kernel(q, k, v, base.SegmentIds(*segments))


def _jax_kernel(
    needed: Array, code: Array, block: int, window: int, cap: float, interpret: Any
) -> Callable:
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    kernel = splash.SplashAttentionKernel(
        _mask_info(needed, code, axis=1),
        None,
        _mask_info(needed, code, axis=0),
        block_sizes=splash.BlockSizes(*[block] * 6, use_fused_bwd_kernel=True),  # type: ignore[misc, arg-type]
        mask_function=_mask_function(len(code), window),
        mask_value=MASKED,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=cap or None,
        residual_checkpoint_name=ATTENTION_OUTPUT,
        interpret=interpret,
    )
    return lambda q, k, v, segments: kernel(q, k, v, splash.SegmentIds(*segments))


def _mask_info(needed: Array, code: Array, *, axis: int) -> Any:
    """Returns the kernel's block tables, for a grid that iterates along `axis`.

    At a skipped block, the kernel prefetches a block that it does need.
    """
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

    index, size = jnp.indices(needed.shape)[axis], needed.shape[axis]
    ahead = jax.lax.cummin(jnp.where(needed, index, size), axis, reverse=True)
    behind = jax.lax.cummax(jnp.where(needed, index, 0), axis)
    fetched = jnp.where(ahead < size, ahead, behind)
    return MaskInfo(fetched[None], None, needed[None].astype(jnp.int32), None, code)  # type: ignore[arg-type]


@functools.cache
def _mask_function(T: int, window: int) -> Any:
    def sees(code: Array, key: Array) -> Array:
        low, high = code & ((1 << _BITS) - 1), jax.lax.shift_right_logical(code, _BITS)
        start, end = jnp.minimum(low, high), jnp.maximum(low, high)
        in_first = key < T
        if window:
            in_first &= (high < low) | (jax.lax.rem(key, window) >= end - start)
        return in_first | ((start + T <= key) & (key < end + T))

    return sees
