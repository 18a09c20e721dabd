"""An attention layer's cache: keys and values in pages of L tokens, and attention over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from crisp_jax.models.architecture import Architecture, AttentionKind, AttentionSpec
from crisp_jax.models.attention import cached_heads, for_every_shard, page_reader
from crisp_jax.models.kernels.softmax import Partial
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.tables import NOWHERE, ChunkPages, QueryGroups, SlotPages


class Pages(NamedTuple):
    """One layer's keys and values. `cache.LayerCache` describes the methods."""

    keys: Float[Array, "D*pages Hkv L K"]
    values: Float[Array, "D*pages Hkv L K"]

    @classmethod
    def abstract(
        cls, arch: Architecture, kind: AttentionKind, pages: int, page: int, decoding: Runtime
    ) -> "Pages":
        heads = cached_heads(arch, kind, decoding)
        shape = decoding.batch_shards * pages, heads, page, kind.head_size
        array = decoding.abstract(decoding.dtype, shape, "batch", "heads")
        return cls(array, array)

    def in_slots(
        self, kind: AttentionKind, slots: SlotPages, length: Array, decoding: Runtime, *qkv: Any
    ) -> tuple[Array, "Pages"]:
        return _attend_slots(self, slots, length, decoding, kind.spec, *qkv)

    def in_chunk(
        self, kind: AttentionKind, chunk: ChunkPages, decoding: Runtime, *qkv: Any
    ) -> tuple[Array, "Pages"]:
        return _attend_chunk(self, chunk, decoding, kind.spec, *qkv)


@jax.jit(static_argnums=(3, 4))  # So that it is traced once for all layers.
def _attend_slots(
    pages: Pages,
    slots: SlotPages,
    length: Int[Array, "D S"],
    decoding: Runtime,
    attention: AttentionSpec,
    q: Float[Array, "D S H K"],
    k: Float[Array, "D S Hkv K"] | None,
    v: Float[Array, "D S Hkv K"] | None,
) -> tuple[Float[Array, "D S H K"], Pages]:
    """Returns the attention of one new token in each slot, and the cache with those tokens in it.

    `length` counts a slot's own tokens, with the new one. It is 0 for an idle slot. Without keys
    and values, the pages are another layer's, which has written them already.
    """

    def one_replica(pages: Pages, q: Array, k: Array, v: Array, tables: Any) -> tuple[Array, Pages]:
        (own_pages, groups), length = tables
        L, heads_per_key = pages.keys.shape[2], q.shape[2]
        page, index = jnp.divmod(length - 1, L)
        places = jnp.where(length > 0, own_pages[jnp.arange(len(q)), page] * L + index, NOWHERE)
        pages = pages if k is None else _write(pages, k, v, places)
        skipped = None
        if attention.window:
            skipped = jnp.repeat(length[:, None] - attention.window, heads_per_key, 1)
        own = _read(q, pages, own_pages, length, skipped, attention=attention, decoding=decoding)
        shared = _read_prompts(_grouped(q, groups), pages, groups, length, attention, decoding)
        return own.merge(jax.tree.map(lambda x: _ungrouped(x, groups), shared)).mean, pages

    return _on_each_device(one_replica, pages, q, k, v, (slots, length), decoding)


def _attend_chunk(
    pages: Pages,
    chunk: ChunkPages,
    decoding: Runtime,
    attention: AttentionSpec,
    q: Float[Array, "D T H K"],
    k: Float[Array, "D T Hkv K"],
    v: Float[Array, "D T Hkv K"],
) -> tuple[Float[Array, "D T H K"], Pages]:
    """Returns the causal attention of a chunk's tokens, and the cache with those tokens in it."""

    def one_replica(
        pages: Pages, q: Array, k: Array, v: Array, chunk: ChunkPages
    ) -> tuple[Array, Pages]:
        pages, groups, length = _write(pages, k, v, chunk.places), chunk.groups, chunk.offset + 1
        visible = jnp.repeat(length[groups.members], q.shape[2], 1)
        skipped = visible - attention.window if attention.window else None
        q = _grouped(q, groups)
        own = _read(
            q,
            pages,
            chunk.own_pages,
            chunk.own_length,
            skipped,
            visible,
            attention=attention,
            decoding=decoding,
        )
        shared = _read_prompts(q, pages, groups, length, attention, decoding)
        return _ungrouped(own.merge(shared).mean, groups), pages

    return _on_each_device(one_replica, pages, q, k, v, chunk, decoding)


def _on_each_device(
    one_replica: Callable[..., tuple[Array, Pages]],
    pages: Pages,
    q: Array,
    k: Array | None,
    v: Array | None,
    tables: Any,
    decoding: Runtime,
) -> tuple[Array, Pages]:
    """Calls `one_replica` on each device's own heads, with scaled [T, Hkv, H / Hkv, K] queries."""

    def on_device(pages: Pages, *inputs: Any) -> tuple[Array, Pages]:
        q, k, v, tables = jax.tree.map(lambda x: x[0], inputs)
        (T, _, K), Hkv = q.shape, pages.keys.shape[1]
        mixed, pages = one_replica(pages, q.reshape(T, Hkv, -1, K) * K**-0.5, k, v, tables)
        return mixed.reshape(1, *q.shape).astype(q.dtype), pages

    heads, rows = decoding.spec(q, "batch", None, "heads"), decoding.spec(q, "batch")
    own = decoding.spec(pages.keys, "batch", "heads")
    k, v = jax.tree.map(lambda x: for_every_shard(x, q.shape[2], decoding), (k, v))
    attend = decoding.on_each_device(on_device, (own, heads, heads, heads, rows), (heads, own))
    return attend(pages, q, k, v, tables)


def _grouped(q: Float[Array, "T Hkv Q K"], groups: QueryGroups) -> Float[Array, "W Hkv MQ K"]:
    return jax.lax.collapse(q[groups.members].swapaxes(1, 2), 2, 4)


def _ungrouped(x: Float[Array, "W Hkv MQ ..."], groups: QueryGroups) -> Float[Array, "T Hkv Q ..."]:
    M = groups.members.shape[1]
    group, member = jnp.divmod(groups.place, M)
    return x.reshape(*x.shape[:2], M, -1, *x.shape[3:])[group, :, member]


def _read_prompts(
    q: Float[Array, "W Hkv MQ K"],
    pages: Pages,
    groups: QueryGroups,
    own_length: Int[Array, " T"],
    attention: AttentionSpec,
    decoding: Runtime,
) -> Partial:
    """Returns each group's attention over its prompt."""
    skipped = None
    if attention.window:
        skipped = own_length[groups.members] + groups.prompt_length[:, None] - attention.window
        skipped = jnp.repeat(skipped, q.shape[2] // groups.members.shape[1], 1)
    table, length = groups.prompt_pages, groups.prompt_length
    return _read(q, pages, table, length, skipped, attention=attention, decoding=decoding)


def _read(
    q: Array,
    pages: Pages,
    table: Array,
    length: Array,
    skipped: Array | None,
    visible: Array | None = None,
    *,
    attention: AttentionSpec,
    decoding: Runtime,
) -> Partial:
    """Under a window, a sequence is read from the first page that any of its queries sees."""
    if skipped is not None:
        L, unseen = pages.keys.shape[2], jnp.maximum(skipped.min(1), 0)
        first = unseen // L
        numbers = first[:, None] + jnp.arange(table.shape[1])
        table = jnp.take_along_axis(table, numbers, axis=1, mode="clip")
        length = jnp.where(unseen < length, length - first * L, 0)
        skipped, visible = jax.tree.map(lambda x: x - L * first[:, None], (skipped, visible))
    read = page_reader(q.shape, decoding)
    return read(q, *pages, table, length, skipped, visible, cap=attention.cap)


def _write(
    pages: Pages, k: Float[Array, "T Hkv K"], v: Float[Array, "T Hkv K"], places: Int[Array, " T"]
) -> Pages:
    """Scatters whole rows of a flat view. For any other scatter XLA may lay the cache out anew."""
    count, Hkv, L, K = pages.keys.shape
    page, index = jnp.divmod(jnp.where(places == NOWHERE, count * L, places), L)
    rows = ((page[:, None] * Hkv + jnp.arange(Hkv)) * L + index[:, None]).ravel()

    def write(old: Array, new: Array) -> Array:
        return old.reshape(-1, K).at[rows].set(new.reshape(-1, K), mode="drop").reshape(old.shape)

    return Pages(write(pages.keys, k), write(pages.values, v))
