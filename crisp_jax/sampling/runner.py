"""The sampler's side on the devices: its copy of the weights, its cache and its programs."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, UInt32

from crisp_jax.data.tokens import Tokens
from crisp_jax.models.architecture import CacheKind
from crisp_jax.models.decoder import Decoder, map_weights, split_trained, unstacked, with_weights
from crisp_jax.models.int8 import in_int8
from crisp_jax.models.many_adapters import joined_adapters
from crisp_jax.models.memory import decoding_bytes, row_tokens, spare_bytes
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling import buffer as buffers
from crisp_jax.sampling.automaton import TokenRules
from crisp_jax.sampling.buffer import NO_ROW, Assignment, ResponseBuffer
from crisp_jax.sampling.cache import Cache, abstract_cache, cache_kinds, page_bytes
from crisp_jax.sampling.decoding import Drawn, Slots, StopAt, burst
from crisp_jax.sampling.prefill import Chunk, embed_chunk, prefill_layer
from crisp_jax.sampling.requests import Settings
from crisp_jax.sampling.rollout import Completions
from crisp_jax.sampling.schedule import slot_pages_of
from crisp_jax.sampling.sizes import MOST_SLOTS, Sizes, Workload, chunk_lengths
from crisp_jax.sampling.states import States, reordered
from crisp_jax.sampling.streaming import Guidance, StreamOptions
from crisp_jax.sampling.tables import SlotPages

_REPLY_TOKENS = 1024  # Written to the buffer in one call.
_KEYS = 256  # Made in one call.


def copy_weights(
    frozen: Decoder, params: Sequence[Mapping[str, Array]], *, decoding: Runtime, int8: bool
) -> Decoder:
    """Returns the weights as decoding reads them, so that no token gathers, casts or slices them.

    Adapters stay apart, because adding them into weights in bf16 would round a small change away.
    `params` has the trained weights once for each adapter.
    """

    def copy(_: str, v: nnx.Variable) -> Array:
        # A weight first moves to its tensor shard, so that each chip gathers only what it keeps.
        axes = ["batch" if axis == "embed" else axis for axis in v.axes]
        return decoding.constrain(v[...].astype(decoding.dtype), *axes) if v.ndim > 1 else v[...]

    model = with_weights(frozen, joined_adapters(params) if params[1:] else params[0])
    copied = map_weights(copy, unstacked(model))
    return in_int8(copied, decoding) if int8 else copied


@jax.jit
def fold_positions(key: UInt32[Array, " 2"], positions: UInt32[Array, " B"]) -> Array:
    """Returns a key for each position."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, positions)


class ModelRunner:
    """Holds the sampler's arrays, and runs its programs on what the host has scheduled.

    Args:
        model: gives the frozen weights, and the shapes and layouts of the trained ones.
        rules: on the host.
        runtime: the one that the model is laid out for.
        reserved_bytes: what others hold on a chip. At 0, that is taken to be the model alone.
        adapters, int8: as for `Sampler`.

    Attributes:
        decoding: the runtime on the mesh that is used for decoding.
        rules: on the devices.
        sizes: set by `resize`.
    """

    sizes: Sizes

    def __init__(
        self,
        model: Decoder,
        rules: TokenRules,
        runtime: Runtime,
        reserved_bytes: int,
        *,
        adapters: int,
        int8: bool,
    ) -> None:
        weight_count = sum(x.size for x in jax.tree.leaves(model))
        self.runtime, self.decoding = runtime, runtime.for_decoding(weight_count)
        decoding = self.decoding
        lists = "end_ids", "separator_ids", "suppressed_ids"
        arrays = {name: np.array(getattr(rules, name), int) for name in lists}
        self.rules = runtime.replicate(rules._replace(**arrays))  # type: ignore[arg-type]
        self._model_shapes = jax.tree.map(_shape_of, model)
        self._adapters, self._frozen = adapters, split_trained(model)[1]
        params, frozen = split_trained(self._model_shapes)
        self._copying = Program(
            copy_weights, (frozen, [params] * adapters), {"decoding": decoding, "int8": int8}
        )
        self._weight_shapes = map_weights(
            lambda _, v: decoding.abstract(v.get_value().dtype, v.get_value().shape, *v.axes),
            jax.eval_shape(
                functools.partial(copy_weights, **self._copying.static), *self._copying.args
            ),
        )
        self._reserved_bytes = reserved_bytes or bytes_per_chip(model)
        self._weights: Decoder | None = None
        self._cache: Cache | None = None
        self._buffer: ResponseBuffer | None = None
        self._settings: Settings | None = None
        self._no_prompts: Tokens | None = None

        whole = runtime.sharding()
        self._copy_weights = jax.jit(
            copy_weights,
            static_argnames=("decoding", "int8"),
            out_shardings=_layouts(self._weight_shapes),
        )
        self._record_burst = jax.jit(buffers.record_burst, donate_argnums=0, out_shardings=whole)
        self._write_replies = jax.jit(buffers.write_replies, donate_argnums=0, out_shardings=whole)
        self._write_begun = jax.jit(buffers.write_begun, donate_argnums=0, out_shardings=whole)
        self._read_completions = jax.jit(
            buffers.read_completions, static_argnames="max_tokens", out_shardings=whole
        )
        self._enlarge = jax.jit(
            buffers.enlarge, static_argnames=("rows", "max_tokens"), out_shardings=whole
        )

        arch, D = model.arch, decoding.batch_shards
        rows = decoding.sharding((D,), ("batch",))
        by_token = decoding.sharding((D, 1, arch.vocab_size), ("batch", None, "vocab"))
        hidden = decoding.sharding((D, 1, arch.width), ("batch", None, "width"))
        caches = _layouts(abstract_cache(arch, dict.fromkeys(cache_kinds(arch), 1), 1, decoding))
        # A prefill only fills the cache, so it leaves out the layers that keep nothing.
        self._cached_layers = [(i, own.mixer) for i, own in enumerate(arch.kinds) if caches[i]]
        assert all(caches[: len(self._cached_layers)]), "those must be the top layers"
        self._read_slots = jax.jit(
            buffers.read_slots,
            static_argnames=("vocab_size", "decoding"),
            out_shardings=Slots(rows, rows, rows, by_token),  # type: ignore[arg-type]
        )
        self._embed_chunk = jax.jit(
            embed_chunk, static_argnames="decoding", out_shardings=(hidden, rows)
        )
        self._prefill_layer = {
            kind: jax.jit(
                prefill_layer,
                static_argnames=("kind", "decoding", "adapters"),
                donate_argnums=(0, 1),
                out_shardings=(caches[i], hidden),
            )
            for i, kind in self._cached_layers
        }
        states = next((own for own in caches if isinstance(own, States)), None)
        self._reordered = jax.jit(
            reordered, static_argnames="decoding", donate_argnums=0, out_shardings=states
        )
        self._burst = jax.jit(
            burst,
            static_argnames=("decoding", "adapters", "width"),
            donate_argnums=0,
            out_shardings=(caches, whole, whole),
        )
        self._of_model = {"decoding": decoding, "adapters": adapters}

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def weight_bytes(self) -> int:
        return bytes_per_chip(self._weight_shapes)

    @property
    def held_bytes(self) -> int:
        beside = bytes_per_chip((self._buffer_shapes(), self.rules))
        return self.weight_bytes + self._cache_bytes + beside

    @property
    def scratch_bytes(self) -> float:
        model, decoding, sizes = self._model_shapes, self.decoding, self.sizes
        scratch = decoding_bytes(model, sizes.chunk_lengths[0], sizes.slots, decoding)
        # Where a device has a single head, XLA's CPU compiler copies the cache to another layout.
        arrays = jax.tree.leaves(self._cache_shapes())
        has_one_head = any(x.sharding.shard_shape(x.shape)[1] == 1 for x in arrays)
        return scratch + self._cache_bytes * (has_one_head and decoding.platform == "cpu")

    def resize(self, workload: Workload) -> None:
        """Works out the sizes for a workload, and frees the cache."""
        model, decoding = self._model_shapes, self.decoding
        resident = self._reserved_bytes + self.weight_bytes + bytes_per_chip(self.rules)
        fits = row_tokens(model, resident, decoding)
        lengths = chunk_lengths(workload, fits, model.arch, decoding)
        scratch = decoding_bytes(model, lengths[0], decoding.slots or MOST_SLOTS, decoding)
        spare = spare_bytes(resident + scratch, decoding)
        spare = min(spare, decoding.memory / 4) if decoding.platform == "cpu" else spare
        self.sizes = Sizes.fitting(workload, model.arch, spare, lengths, decoding)
        self.free_cache()

    def set_weights(self, params: Sequence[Mapping[str, Array]]) -> None:
        """Frees the copy of the weights, and makes a new one if any trained weights are given."""
        self._weights = None
        if params:
            every = [dict(own) for own in params]
            every += every[:1] * (self._adapters - len(every))
            self._weights = self._copy_weights(self._frozen, every, **self._copying.static)

    def free_cache(self) -> None:
        self._cache = self._no_prompts = None

    def free_buffer(self) -> None:
        self._buffer = self._settings = None

    def set_settings(self, settings: Settings) -> None:
        """Puts each row's settings on the devices, and gives the buffer that many rows."""
        self._settings = self.runtime.replicate(settings)
        N, R = len(settings.limit), self.sizes.max_tokens
        if self._buffer is None:
            self._buffer = self.runtime.zeros_like(ResponseBuffer.of(self.runtime.abstract, N, R))
        elif self._buffer.ids.shape != (N, R):
            self._buffer = self._enlarge(self._buffer, rows=N, max_tokens=R)

    def group_keys(self, seed: int, positions: np.ndarray) -> np.ndarray:
        """Returns `fold_in(PRNGKey(seed), position)` for each position, on the host."""
        key = self.runtime.replicate(jax.random.PRNGKey(seed))
        padded = np.pad(positions.astype(np.uint32), (0, -len(positions) % _KEYS))
        keys = [fold_positions(key, self.runtime.replicate(p)) for p in padded.reshape(-1, _KEYS)]
        return np.array(jax.device_get(keys), np.uint32).reshape(-1, 2)[: len(positions)]

    def prefill(self, chunk: Chunk) -> None:
        """Puts a chunk's tokens in the cache."""
        weights, decoding, cache = self._weights, self.decoding, self._ready_cache()
        assert weights is not None and self._buffer is not None
        chunk = decoding.place(chunk, "batch")
        x, embeddings = self._embed_chunk(weights, chunk, self._buffer.ids, decoding=decoding)
        for i, kind in self._cached_layers:
            cache[i], x = self._prefill_layer[kind](
                cache[i], x, embeddings[i], weights.stacks[i], chunk, kind=kind, **self._of_model
            )

    def reorder_states(self, order: Int[np.ndarray, "D pages"]) -> None:
        """Moves the recurrent states, a layer at a time so that only one layer's exist twice."""
        if (order == np.arange(order.shape[1])).all():
            return
        cache, placed = self._ready_cache(), self.decoding.place(order, "batch")
        for i, own in enumerate(cache):
            if isinstance(own, States):
                cache[i] = self._reordered(own, placed, decoding=self.decoding)

    def decode(
        self,
        assigned: Assignment,
        width: int,
        pages: Mapping[CacheKind, SlotPages],
        stop_at: StopAt,
        prompts: Tokens | None,
        guidance: Guidance | None,
    ) -> tuple[np.ndarray, np.ndarray, Drawn]:
        """Runs a burst. Returns each slot's new length, whether it has ended, and what it drew.

        The slots' `prompts` are needed only if one of them has a repetition penalty.
        """
        decoding, static = self.decoding, {"decoding": self.decoding}
        if self._no_prompts is None:
            self._no_prompts = decoding.zeros_like(self._prompt_shapes())
        prompts = self._no_prompts if prompts is None else decoding.place(prompts, "batch")
        (assigned, pages), V = decoding.place((assigned, pages), "batch"), self.vocab_size
        slots = self._read_slots(
            self._buffer, self._settings, assigned, prompts, vocab_size=V, **static
        )
        how = self.runtime.replicate(stop_at), self.rules, guidance and guidance.placed(decoding)
        self._cache, end, drawn = self._burst(
            self._ready_cache(), self._weights, slots, pages, *how, width=width, **self._of_model
        )
        # Ctrl-C is likeliest during this wait, and must not leave the buffer ahead of the host.
        length, ended = jax.device_get((end.length, end.ended))
        self._buffer = self._record_burst(self._buffer, assigned, end, drawn)
        return length, ended, drawn

    def write_replies(self, tokens: Int[np.ndarray, "T 3"]) -> None:
        """Puts tokens in the buffer. Each is given as a row, an index and an id."""
        padded = np.pad(tokens, ((0, -len(tokens) % _REPLY_TOKENS), (0, 0)), constant_values=NO_ROW)
        for part in padded.reshape(-1, _REPLY_TOKENS, 3):
            self._buffer = self._write_replies(self._buffer, self.runtime.replicate(part))

    def write_begun(self, rows: Int[np.ndarray, "B G"], begun: Completions) -> np.ndarray:
        """Puts responses in the buffer, and returns the index at which each one's turn starts."""
        self._buffer, turn_start = self._write_begun(
            self._buffer, self.runtime.replicate(rows), begun, self.rules
        )
        return jax.device_get(turn_start)

    def read_completions(
        self, rows: np.ndarray, lengths: np.ndarray, ended: np.ndarray, max_tokens: int
    ) -> Completions:
        """Returns the responses in the [B, G] `rows`, which stay on the devices."""
        rows, lengths, ended = self.runtime.replicate((rows, lengths, ended))
        return self._read_completions(self._buffer, rows, lengths, ended, max_tokens=max_tokens)

    def read_ids(self, rows: Sequence[int]) -> np.ndarray:
        """Returns the ids in these rows, on the host."""
        assert self._buffer is not None
        return jax.device_get(self._buffer.ids)[rows]

    def programs(
        self, settings: Settings, *, multi_turn: bool, begun_groups: int, streaming: bool
    ) -> Iterator[Program]:
        """Yields the programs for the current sizes. Of each kind, the largest comes first."""
        runtime, decoding, sizes = self.runtime, self.decoding, self.sizes
        static, weights, rules = {"decoding": decoding}, self._weight_shapes, self.rules
        cache, buffer, D = self._cache_shapes(), self._buffer_shapes(), decoding.batch_shards
        yield self._copying._replace(fn=self._copy_weights)

        # Layers share a program if they are of one kind, and are trained in the same way.
        kinds, layers = weights.arch.kinds, weights.stacks
        distinct = {(kinds[i], jax.tree.structure(layers[i])): i for i, _ in self._cached_layers}
        for T in sizes.chunk_lengths:
            chunk = Chunk.of(self._by_replica, T, sizes)
            yield (embed := Program(self._embed_chunk, (weights, chunk, buffer.ids), static))
            x, embeddings = _results(embed)
            for i in distinct.values():
                args, kind = (cache[i], x, embeddings[i], layers[i], chunk), kinds[i].mixer
                yield Program(self._prefill_layer[kind], args, {"kind": kind, **self._of_model})
        if states := next((own for own in cache if isinstance(own, States)), None):
            order = self._by_replica(len(states.matrices) // D)
            yield Program(self._reordered, (states, order), static)

        N, by_slot = len(buffer.ids), self._by_replica(sizes.slots)
        settings = jax.tree.map(lambda x: runtime.abstract(x.dtype, (N, *x.shape[1:])), settings)
        assigned, scalar = Assignment(by_slot, by_slot, by_slot), runtime.abstract("int32")
        read = Program(
            self._read_slots,
            (buffer, settings, assigned, self._prompt_shapes()),
            {"vocab_size": self.vocab_size, **static},
        )
        slots, guidance = _results(read), None
        if streaming:
            idle = np.zeros(by_slot.shape, bool)
            guidance = Guidance.of(StreamOptions(1, None, False), [], idle, self.vocab_size)
            guidance = guidance.placed(dataclasses.replace(decoding, planning=True))
        how = StopAt(scalar, scalar), rules, guidance
        bursts = [
            Program(
                self._burst,
                (cache, weights, slots, slot_pages_of(self._by_replica, S, sizes), *how),
                {"width": S, **self._of_model},
            )
            for S in sizes.widths
        ]
        yield read
        yield from bursts
        _, end, drawn = _results(bursts[-1])
        yield Program(self._record_burst, (buffer, assigned, end, drawn), {})

        G, R = sizes.group_size, sizes.max_tokens
        (_, rows), _, _, ended = Completions.of(runtime.abstract, sizes.max_prompts, G, R)
        yield Program(self._read_completions, (buffer, rows, rows, ended), {"max_tokens": R})
        key, positions = runtime.abstract("uint32", (2,)), runtime.abstract("uint32", (_KEYS,))
        yield Program(fold_positions, (key, positions), {})
        if multi_turn:
            tokens = runtime.abstract("int32", (_REPLY_TOKENS, 3))
            yield Program(self._write_replies, (buffer, tokens), {})
        if begun_groups:
            begun = Completions.of(runtime.abstract, begun_groups, G, R)
            yield Program(self._write_begun, (buffer, begun.responses.length, begun, rules), {})

    @property
    def vocab_size(self) -> int:
        return self._model_shapes.arch.vocab_size

    @property
    def _cache_bytes(self) -> int:
        costs = page_bytes(self._model_shapes.arch, self.sizes.page, self.decoding)
        return sum(costs[kind] * count for kind, count in self.sizes.pages.items())

    def _ready_cache(self) -> Cache:
        if self._cache is None:
            self._cache = self.decoding.zeros_like(self._cache_shapes())
        return self._cache

    def _by_replica(self, *shape: int) -> Any:
        return self.decoding.abstract("int32", (self.decoding.batch_shards, *shape), "batch")

    def _cache_shapes(self) -> Cache:
        arch, sizes = self._model_shapes.arch, self.sizes
        return abstract_cache(arch, sizes.pages, sizes.page, self.decoding)

    def _buffer_shapes(self) -> ResponseBuffer:
        rows = self.sizes.max_prompts * self.sizes.group_size
        return ResponseBuffer.of(self.runtime.abstract, rows, self.sizes.max_tokens)

    def _prompt_shapes(self) -> Tokens:
        S, P = self.sizes.slots, self.sizes.max_prompt_length
        return Tokens(self._by_replica(S, P), self._by_replica(S))


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def _layouts(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def _results(program: Program) -> Any:
    """Returns the shapes and layouts of what a program returns."""
    return program.fn.eval_shape(*program.args, **program.static)
