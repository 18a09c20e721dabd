"""Chooses attention's kernels. Each device runs one on its own row and its own heads."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from crisp_jax.models.architecture import FULL_ATTENTION, Architecture, AttentionKind, AttentionSpec
from crisp_jax.models.kernels import paged, paged_gpu, paged_tpu
from crisp_jax.models.kernels.flash_gpu import flash_attention
from crisp_jax.models.kernels.softmax import Partial
from crisp_jax.models.kernels.splash import Row, splash_attention
from crisp_jax.models.kernels.tiled import tiled_attention
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.runtime import Runtime

# The numbers of queries and of keys in a tile. Small tiles stay in a CPU core's cache, and waste
# little at a response's edges. Large ones keep an accelerator busy.
_CPU_TILE, _LARGE_TILE = (32, 64), (1024, 1024)


def packed_attention(
    pack: Pack, runtime: Runtime, attention: AttentionSpec = FULL_ATTENTION
) -> Callable[..., Array]:
    """Returns a function from [N, T, H, K] queries, keys and values to attention's output.

    Its argument `slides` turns the window off. That may be traced, so that layers with and without
    the window share one scan.
    """
    window, cap = attention.window * (attention.window < pack.ids.shape[1]), attention.cap
    layout = pack.spans, pack.group, pack.in_response

    def one_row(inputs: Any, slides: Array) -> Array:
        q, k, v, (spans, group, in_response) = jax.tree.map(lambda x: x[0], inputs)
        visible = spans
        if window:
            visible = jax.tree.map(
                functools.partial(jnp.where, slides), spans.latest(window), spans
            )
        if runtime.attention == "fused":
            interpret = runtime.platform != "gpu"
            return flash_attention(q, k, v, visible, interpret=interpret, cap=cap)[None]
        if runtime.attention == "plain":
            tile, width = _CPU_TILE if runtime.platform == "cpu" else _LARGE_TILE
            return tiled_attention(q, k, v, visible, tile=tile, width=width, cap=cap)[None]
        row, interpret = Row(visible, group, in_response), runtime.platform != "tpu"
        return splash_attention(q, k, v, row, window, slides, interpret=interpret, cap=cap)[None]

    def attend(q: Array, k: Array, v: Array, slides: ArrayLike = True) -> Array:
        heads, rows = runtime.spec(q, "batch", None, "heads"), runtime.spec(q, "batch")
        k, v = (for_every_shard(x, q.shape[2], runtime) for x in (k, v))
        specs = (heads, heads, heads, rows), runtime.sharding().spec
        inputs = q * q.shape[-1] ** -0.5, k, v, layout
        return runtime.on_each_device(one_row, specs, heads)(inputs, jnp.asarray(slides))

    return attend


def page_reader(queries: tuple[int, ...], runtime: Runtime) -> Callable[..., Partial]:
    """Returns the runtime's `read_pages`, for queries of the shape [W, Hkv, Q, K]."""
    W, _, Q, K = queries
    if runtime.attention == "splash":
        return functools.partial(paged_tpu.read_pages, interpret=runtime.platform != "tpu")
    if runtime.attention == "fused" and paged_gpu.takes(K):
        return functools.partial(paged_gpu.read_pages, interpret=runtime.platform != "gpu")
    together = max(1, 48 // Q) if runtime.platform == "cpu" else W
    return functools.partial(paged.read_pages, together=together)


def cached_heads(arch: Architecture, kind: AttentionKind, runtime: Runtime) -> int:
    """Returns the number of key-value heads after `for_every_shard` has repeated them."""
    return _key_heads(arch.heads, kind.kv_heads, runtime)


def for_every_shard(
    x: Float[Array, "... Hkv K"], heads: int, runtime: Runtime
) -> Float[Array, "... more K"]:
    """Returns keys or values, with their heads repeated if there are too few to shard.

    Each tensor shard needs the key-value heads that go with its own query heads.
    """
    return jnp.repeat(x, _key_heads(heads, x.shape[-2], runtime) // x.shape[-2], axis=-2)


def _key_heads(heads: int, kv_heads: int, runtime: Runtime) -> int:
    tensor = runtime.mesh.shape["tensor"]
    return kv_heads if heads % tensor else math.lcm(kv_heads, tensor)
