"""Fills the cache with tokens that are known already, many at a time.

Those are prompts, an environment's replies, and responses whose cache was lost. They are laid end
to end in chunks. A chunk goes through the sampler's own weights one layer at a time, so that one
layer's program is compiled for them all.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from crisp_jax.models.architecture import CacheKind, MixerKind
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.layers import DecoderLayer
from crisp_jax.models.many_adapters import choosing_adapters
from crisp_jax.models.self_attention import Rotary
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.cache import LayerCache
from crisp_jax.sampling.pool import Owner, PagePool
from crisp_jax.sampling.sizes import Sizes
from crisp_jax.sampling.tables import NOWHERE, ChunkPages, QueryGroups

_IN_BUFFER = -1  # As the id of a token that only the devices know.


class Span(NamedTuple):
    """The tokens of a prompt or a response, from `start` to before `end`, that the cache lacks."""

    start: int
    end: int
    known_ids: Sequence[int]  # The first ids. A response's others are in its row of the buffer.
    owner: Owner
    prompt: Owner | None = None  # That of a response.
    prompt_length: int = 0
    adapter: int = 0


class Chunk(NamedTuple):
    """T tokens for each of the model's D replicas."""

    ids: Int[Array, "D T"]
    row: Int[Array, "D T"]
    position: Int[Array, "D T"]
    adapter: Int[Array, "D T"]
    pages: dict[CacheKind, ChunkPages]

    @classmethod
    def of(cls, make: Callable[..., Any], T: int, sizes: Sizes) -> "Chunk":
        """Returns a chunk in which each array is `make(*shape)`, for a shape without the D."""
        W, M = sizes.chunk_groups(T), sizes.tile

        def tables(kind: CacheKind) -> ChunkPages:
            for_prompt = sizes.table_length(kind, sizes.max_prompt_length)
            for_either = max(for_prompt, sizes.table_length(kind, sizes.max_tokens))
            groups = QueryGroups(make(W, M), make(T), make(W, for_prompt), make(W))
            return ChunkPages(make(T), make(T), make(W, for_either), make(W), groups)

        return cls(make(T), make(T), make(T), make(T), {kind: tables(kind) for kind in sizes.pages})


def plan_chunks(
    spans: Sequence[Sequence[Span]], pools: Sequence[Sequence[PagePool]], sizes: Sizes
) -> Iterator[Chunk]:
    """Yields chunks, on the host, that hold each replica's spans in their order.

    They must be computed in this order too, since a chunk may reuse pages of the one before.
    """
    queues = [collections.deque(own) for own in spans]
    while any(queues):
        needed = max(_room_needed(queue, sizes) for queue in queues)
        # The longest length that would be no more than an eighth padding.
        fitting = (length for length in sizes.chunk_lengths if 7 * length <= 8 * needed)
        length = next(fitting, sizes.chunk_lengths[-1])
        rows = [_next_chunk(*own, length, sizes) for own in zip(queues, pools, strict=True)]
        yield jax.tree.map(lambda *each: np.stack(each), *rows)


def _room_needed(spans: Sequence[Span], sizes: Sizes) -> int:
    """Returns the length of a chunk that has enough tokens and enough groups for all of these."""
    counts = [span.end - span.start for span in spans]
    return max(sum(counts), sum(-(-count // sizes.tile) for count in counts) * sizes.tile // 2)


def _next_chunk(
    queue: collections.deque[Span], pools: Sequence[PagePool], T: int, sizes: Sizes
) -> Chunk:
    """Returns one replica's row of a chunk, with as many tokens as fit taken from the queue."""
    chunk: Any = Chunk.of(lambda *shape: np.zeros(shape, np.int32), T, sizes)
    used, cached = 0, {}
    for pages in chunk.pages.values():
        pages.places[:] = NOWHERE
    for group in range(sizes.chunk_groups(T)):
        if not queue or used == T:
            break
        span = queue.popleft()
        count = min(span.end - span.start, sizes.tile, T - used)
        tokens, part = used + np.arange(count), span._replace(end=span.start + count)
        known = span.known_ids[part.start : part.end]
        chunk.ids[tokens] = _IN_BUFFER
        chunk.ids[tokens[: len(known)]] = known
        chunk.row[tokens], chunk.adapter[tokens] = max(span.owner, 0), span.adapter
        chunk.position[tokens] = span.prompt_length + np.arange(part.start, part.end)
        for pool in pools:
            _add_group(chunk.pages[pool.kind], group, tokens, part, pool, sizes.page)
        used, cached[span.owner] = used + count, part.end
        if part.end < span.end:
            queue.appendleft(span._replace(start=part.end))
    for pool, (owner, count) in itertools.product(pools, cached.items()):
        pool.slide(owner, count)
    return chunk


def _add_group(
    pages: Any, group: int, tokens: np.ndarray, span: Span, pool: PagePool, L: int
) -> None:
    """Enters a span that has these places in the chunk in one kind of cache's tables."""
    groups, index = pages.groups, np.arange(span.start, span.end)
    own = pool.table(span.owner, span.end)
    shared = [] if span.prompt is None else pool.table(span.prompt)
    if not pool.kind.is_state:
        pages.places[tokens] = np.asarray(own)[index // L] * L + index % L
    pages.offset[tokens], pages.own_length[group] = index, span.end
    pages.own_pages[group, : len(own)] = own
    groups.members[group] = tokens[0]
    groups.members[group, : len(tokens)] = tokens
    groups.place[tokens] = group * groups.members.shape[1] + np.arange(len(tokens))
    groups.prompt_pages[group, : len(shared)] = shared
    groups.prompt_length[group] = span.prompt_length


def embed_chunk(
    weights: Decoder, chunk: Chunk, response_ids: Int[Array, "N R"], *, decoding: Runtime
) -> tuple[Float[Array, "D T width"], Sequence[Float[Array, "D T narrow"] | None]]:
    """Returns the first layer's input, and each layer's own embedding."""
    # In the cache a response begins with its prompt's last token, so its own ids come one later.
    in_buffer = response_ids[chunk.row, next(iter(chunk.pages.values())).offset - 1]
    x, own = weights.embed(jnp.where(chunk.ids == _IN_BUFFER, in_buffer, chunk.ids), decoding)
    return x, [None] * weights.arch.layers if own is None else list(own)


def prefill_layer(
    cache: LayerCache,
    x: Float[Array, "D T width"],
    embedding: Float[Array, "D T narrow"] | None,
    layer: DecoderLayer,
    chunk: Chunk,
    *,
    kind: MixerKind,
    decoding: Runtime,
    adapters: int,
) -> tuple[LayerCache, Float[Array, "D T width"]]:
    """Returns one layer's cache with the chunk's tokens in it, and the next layer's input."""
    mix = functools.partial(cache.in_chunk, kind, chunk.pages[kind.cache], decoding)
    layer = choosing_adapters(layer, chunk.adapter, adapters)
    x, cache, _ = layer(x, embedding, Rotary.at(chunk.position, kind), mix, decoding)
    return cache, x
