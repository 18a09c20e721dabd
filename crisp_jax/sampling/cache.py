"""The sampler's cache. Each layer's kind says what it keeps, behind one interface.

Layers of one `CacheKind` share their page numbers, so the host keeps one table for them all.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax
from jaxtyping import Array, Int

from crisp_jax.models.architecture import Architecture, CacheKind
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.pages import Pages
from crisp_jax.sampling.states import States
from crisp_jax.sampling.tables import ChunkPages, SlotPages


class LayerCache(Protocol):
    """What one layer keeps. With all but its `inputs` bound, either method is a `Mix`."""

    def in_slots(
        self,
        kind: Any,
        slots: SlotPages,
        length: Int[Array, "D S"],
        decoding: Runtime,
        /,
        *inputs: Any,
    ) -> tuple[Array, "LayerCache"]:
        """Mixes one new token in each slot. `length` includes it, and is 0 for an idle slot."""

    def in_chunk(
        self, kind: Any, chunk: ChunkPages, decoding: Runtime, /, *inputs: Any
    ) -> tuple[Array, "LayerCache"]:
        """Mixes a chunk's tokens. Both methods also return the cache with those tokens in it."""


Cache = list[LayerCache | None]  # By layer. One that reads another layer's keys keeps nothing.


def cache_kinds(arch: Architecture) -> list[CacheKind]:
    return sorted({kind.mixer.cache for kind in arch.kinds})


def abstract_cache(
    arch: Architecture, pages: Mapping[CacheKind, int], page: int, decoding: Runtime
) -> Cache:
    """Returns the shapes of a cache in which each replica has this many pages of `page` tokens."""

    def of_layer(mixer: Any) -> LayerCache:
        own: Any = States if mixer.cache.is_state else Pages
        return own.abstract(arch, mixer, pages[mixer.cache], page, decoding)

    return [of_layer(kind.mixer) if kind.mixer.has_cache else None for kind in arch.kinds]


def layer_page_bytes(arch: Architecture, page: int, decoding: Runtime) -> list[int]:
    """Returns what one page takes of one chip in each layer. A TPU pads a head to 128s."""

    def on_chip(array: jax.ShapeDtypeStruct) -> int:
        *rows, size = array.sharding.shard_shape(array.shape)
        size += -size % 128 if decoding.platform == "tpu" else 0
        return math.prod(rows) * size * array.dtype.itemsize

    one_page = abstract_cache(arch, dict.fromkeys(cache_kinds(arch), 1), page, decoding)
    return [sum(map(on_chip, jax.tree.leaves(own))) for own in one_page]


def page_bytes(arch: Architecture, page: int, decoding: Runtime) -> dict[CacheKind, int]:
    """Returns what one page of each kind takes of one chip, in all the layers of that kind."""
    totals = collections.Counter[CacheKind]()
    for kind, size in zip(arch.kinds, layer_page_bytes(arch, page, decoding), strict=True):
        totals[kind.mixer.cache] += size
    return dict(totals)
