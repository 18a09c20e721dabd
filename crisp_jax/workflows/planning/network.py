"""The collectives that each program makes, from shapes, and the time that they take.

A test holds their bytes and hops to those of XLA's partitioned programs. Each collective is
timed as a ring over one link in one direction, and none overlaps with arithmetic.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx

from crisp_jax.models.decoder import Decoder, named_weights
from crisp_jax.models.truncation import search_rounds
from crisp_jax.parallel.chips import Topology
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.choice import BITS_IF_SHARDED, BLOCK

HOP_SECONDS = 1e-6
_METRICS = 10  # About how many sums a loss returns.
Kind = Literal["all-gather", "all-reduce", "reduce-scatter"]


class Collective(NamedTuple):
    kind: Kind
    bytes: float  # On one device: after a gather, or before a scatter.
    devices: int
    times: float = 1
    spans_slices: bool = False

    @property
    def hops(self) -> float:
        return self.times * (self.devices - 1) * (2 if self.kind == "all-reduce" else 1)

    @property
    def sent_bytes(self) -> float:
        """What each device sends, in all of its hops."""
        return self.hops * self.bytes / self.devices


def seconds(collectives: Iterable[Collective], target: Topology) -> float:
    links, total = target.chip.links, 0.0
    for one in collectives:
        if one.spans_slices and target.slices > 1:
            within = one._replace(devices=one.devices // target.slices, spans_slices=False)
            across = one._replace(devices=target.slices, bytes=one.bytes / within.devices)
            total += seconds([within], target) + across.sent_bytes / links.other_slice
        else:
            total += one.hops * HOP_SECONDS + one.sent_bytes / links.neighbour
    return total


def of_pass(
    model: Decoder, tokens: int, runtime: Runtime, *, backward: bool = False
) -> Iterator[Collective]:
    """Yields the collectives of one microbatch, with a row of `tokens` on each batch shard."""
    yield from _of_weights(model, runtime, backward)
    arch, tensor = model.arch, runtime.mesh.shape["tensor"]
    row = tokens * arch.width * jnp.dtype(runtime.dtype).itemsize
    # Attention and the MLP each gather the residual stream and scatter their result, and each norm
    # sums its squares. The embedding and the final norm do it once more between them.
    forward, back = 2 * arch.layers + 1, backward * model.trained_layers
    yield Collective("all-gather", row, tensor, forward + 4 * back + backward)
    kept = 0 if runtime.remat == "full" else 2 * back  # A result that is kept stays whole.
    yield Collective("reduce-scatter", row, tensor, forward - kept + (0 if kept else back))
    yield Collective("all-reduce", row, tensor, kept)
    yield Collective("all-reduce", 4 * tokens, tensor, forward + 4 * back)
    yield Collective("all-reduce", row, tensor, 5 * back)  # For five projections' inputs.
    if of_layers := row * arch.layers * arch.per_layer_width / arch.width:  # Their embeddings.
        yield Collective("all-gather", of_layers, runtime.mesh.shape["fsdp"], 1 + backward)
        yield Collective("all-reduce", of_layers, tensor)
    if model.score is None:  # Four sums over the vocabulary for each chunk, and its gradient.
        chunks = -(-tokens // runtime.logit_chunk)
        yield Collective("all-reduce", 4 * tokens / chunks, tensor, 4 * chunks)
        yield Collective("all-reduce", row / chunks, tensor, backward * chunks)
    yield Collective("all-reduce", 4, runtime.batch_shards, backward * _METRICS)


def _of_weights(model: Decoder, runtime: Runtime, backward: bool) -> Iterator[Collective]:
    """Yields those that gather each weight, and that sum its gradient over the batch shards."""
    data, fsdp, _ = runtime.mesh.shape.values()
    lowest_trained = model.arch.layers - model.trained_layers
    is_tied = model.lm_head is None and model.score is None
    for name, weight in named_weights(model).items():
        value, is_layer = weight.get_value(), name.startswith("stacks.")
        uses = value.shape[0] if is_layer else 1 + (is_tied and name.startswith("embed_tokens"))
        shard = math.prod(value.sharding.shard_shape(value.shape)[is_layer:])
        shard *= jnp.dtype(runtime.dtype).itemsize
        is_trained = backward and isinstance(weight, nnx.Param)
        if name.startswith("embed_tokens_per_layer"):  # It is read in place. See `of_pass`.
            yield Collective("all-reduce", shard, data, is_trained, spans_slices=True)
            continue
        if "embed" not in weight.axes or not runtime.splits(model.arch.width, "embed"):
            yield Collective("all-reduce", shard, data * fsdp, uses * is_trained, spans_slices=True)
            continue
        is_read_again = backward and is_layer and model.layers_of(name)[0] >= lowest_trained
        yield Collective("all-gather", shard * fsdp, fsdp, uses * (1 + is_read_again))
        yield Collective("reduce-scatter", shard * fsdp, fsdp, uses * is_trained)
        yield Collective("all-reduce", shard, data, uses * is_trained, spans_slices=True)


def of_decoding_layers(model: Decoder, tokens: int, decoding: Runtime) -> Iterator[Collective]:
    """Yields the collectives of the sampler's embedding and layers, for `tokens` a replica."""
    arch, tensor = model.arch, decoding.mesh.shape["tensor"]
    adapted = model.trained_layers * model.has_adapters
    row = tokens * arch.width * jnp.dtype(decoding.dtype).itemsize
    yield Collective("all-reduce", row, tensor, 2 * (arch.layers - adapted) + 1)
    # With an adapter the sum is in f32, and the adapter's few numbers are summed too.
    yield Collective("all-reduce", 4 * tokens * arch.width, tensor, 2 * adapted)
    yield Collective("all-reduce", 4 * tokens, tensor, 2 * adapted)


def of_choice(model: Decoder, slots: int, decoding: Runtime, searches: int) -> Iterator[Collective]:
    """Yields those that choose a token in each slot. Top-k and top-p each need a search."""
    tensor, rounds = decoding.mesh.shape["tensor"], search_rounds(BITS_IF_SHARDED)
    yield Collective("all-reduce", 4 * slots, tensor, 1 + searches)
    yield Collective("all-reduce", 4 * slots * 2**BITS_IF_SHARDED, tensor, searches * rounds)
    yield Collective("all-reduce", 4 * slots * model.arch.vocab_size / BLOCK, tensor)
    yield Collective("all-reduce", 4 * slots * BLOCK, tensor)
    yield Collective("all-gather", 4 * decoding.batch_shards, decoding.batch_shards)


def of_weight_copy(model: Decoder, runtime: Runtime, decoding: Runtime) -> Iterator[Collective]:
    """Yields those that give the sampler its copy of the weights."""
    copies = min(decoding.batch_shards, runtime.mesh.shape["fsdp"])
    for weight in named_weights(model).values():
        shape = weight.get_value().shape
        if "embed" in weight.axes:
            own = math.prod(decoding.sharding(shape, weight.axes).shard_shape(shape))
            layers = shape[0] if len(shape) > 2 else 1
            size = own * jnp.dtype(runtime.dtype).itemsize / layers
            yield Collective("all-gather", size, copies, layers)
