"""How long a step takes, from shapes and lengths.

Arithmetic and memory run at the chip's peak. Collectives and the kernels' grid steps are added to
that, with no overlap.
"""

import collections
import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from crisp_jax.data.microbatches import MicrobatchPlan, Unit, plan_microbatches
from crisp_jax.data.packing import Packer, pieces_of
from crisp_jax.models.architecture import Architecture, AttentionKind
from crisp_jax.models.attention import cached_heads
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, split_trained
from crisp_jax.models.flops import (
    applied_weights,
    keys_seen,
    mixer_weights,
    pass_flops,
    recomputed_flops,
)
from crisp_jax.models.kernels.paged_tpu import pages_a_step
from crisp_jax.models.kernels.splash import block_size
from crisp_jax.parallel.chips import Topology
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.cache import layer_page_bytes
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.sampling.sizes import BURST, Sizes
from crisp_jax.workflows.planning import network

GRID_STEP_SECONDS = 0.35e-6  # What a TPU kernel spends on each step of its grid, work or none.


class Cost(NamedTuple):
    flops: float  # Of one step's real tokens, on all chips.
    seconds: dict[str, float]  # By what they are spent on.

    def plus(self, other: "Cost") -> "Cost":
        seconds = {name: own + other.seconds[name] for name, own in self.seconds.items()}
        return Cost(self.flops + other.flops, seconds)

    def times(self, count: float) -> "Cost":
        return Cost(count * self.flops, {name: count * own for name, own in self.seconds.items()})

    @property
    def total(self) -> float:
        return float(sum(self.seconds.values()))


def long_tailed(B: int, G: int, *, mean: int | None, limit: int) -> np.ndarray:
    """Returns [B, G] quantiles of an exponential that is cut at `limit`, in a fixed shuffle.

    A `mean` of None is a third of the limit, and at 0 every length is the limit.
    """
    mean = limit // 3 if mean is None else mean
    if not 0 < mean < limit:
        return np.full((B, G), limit)
    quantiles = -np.log1p(-(np.arange(B * G) + 0.5) / (B * G))
    scale = brentq(
        lambda s: np.minimum(s * quantiles, limit).mean() - mean, 0, limit / quantiles[0]
    )
    lengths = np.clip(np.round(scale * quantiles), 1, limit).astype(int)
    return np.random.default_rng(0).permutation(lengths).reshape(B, G)


def packed(
    model: Decoder,
    groups: Sequence[EncodedGroup],
    packer: Packer,
    target: Topology,
    *,
    backward: bool = False,
    units: Sequence[list[Unit]] | None = None,
) -> Cost:
    """Returns the cost of one pass over the groups, in the microbatches that a run would plan."""
    runtime, pieces = packer.runtime, pieces_of(groups, units)
    plans = plan_microbatches(pieces, packer.lengths, runtime.batch_shards)
    rows = collections.Counter(plan.length for plan in plans)
    computed, real = runtime.batch_shards * sum(rows.elements()), sum(p.size for p in pieces)
    flops, peak = pass_flops(model, groups, backward=backward), _peak(model, runtime, target)
    again = recomputed_flops(model, groups, runtime.remat) if backward else 0
    grid_steps, arch = 0, model.arch
    lowest_trained = arch.layers - backward * model.trained_layers
    layers = collections.Counter(
        (own.mixer, i >= lowest_trained) for i, own in enumerate(arch.kinds)
    )
    for (kind, is_trained), count in layers.items():
        if runtime.attention != "splash" or not isinstance(kind, AttentionKind):
            continue  # A GPU runs a grid's steps side by side.
        # The kernel runs once more in the backward pass, and once again if its output isn't kept.
        calls = 1 + is_trained * (1 + (runtime.remat != "none"))
        blocks = sum(needed_block_count(plan, groups, kind) for plan in plans)
        # The backward pass also visits the half of the doubled keys that no query sees.
        unseen = sum(-(-plan.length // block_size(plan.length, kind.head_size)) for plan in plans)
        grid_steps += count * _own(arch.heads, runtime) * (calls * blocks + is_trained * unseen)
    return Cost(
        flops,
        {
            "tokens": flops / peak,
            "recomputation": again / peak,
            "padding": (flops + again) / peak * (computed / real - 1),
            "kernels' steps": grid_steps * GRID_STEP_SECONDS,
            "network": sum(
                count
                * network.seconds(network.of_pass(model, T, runtime, backward=backward), target)
                for T, count in rows.items()
            ),
        },
    )


def rollout(
    model: Decoder,
    groups: Sequence[EncodedGroup],
    sampler: Sampler,
    target: Topology,
    *,
    max_staleness: int = 0,
    searches: int = 0,
) -> Cost:
    """Returns the cost of sampling. Each token waits for the weights and the filled cache.

    Args:
        model: laid out for training.
        groups: the prompts, with responses of the lengths that will be drawn.
        sampler: has the slots, and the mesh on which it decodes.
        target: the slice.
        max_staleness: GRPO's key of that name.
        searches: how many of top-k and top-p are on.
    """
    lengths = np.array([[len(ids) for ids in group.responses] for group in groups], int)
    prompts = np.array([len(group.prompt) for group in groups])
    arch, chip, sizes, decoding = model.arch, target.chip, sampler.sizes, sampler.decoding
    copies, peak = decoding.batch_shards, _peak(model, decoding, target)
    adapters = sum(x.size for x in split_trained(model)[0].values()) * model.has_adapters
    token_flops = 2 * (applied_weights(arch) + sampler.adapters * adapters)

    weights = collectives = 0.0
    for width, steps in _decoding_steps(lengths.ravel(), sizes, copies, max_staleness).items():
        products = copies * width * (token_flops + 2 * arch.width * arch.vocab_size) / peak
        weights += steps * max(sampler.weight_bytes / chip.bandwidth, products)
        made = (
            *network.of_decoding_layers(model, width, decoding),
            *network.of_choice(model, width, decoding, searches),
        )
        collectives += steps * network.seconds(made, target)

    # At most a batch is carried, so this bounds what has to be rebuilt.
    filled = prompts.sum() + (prompts.sum() + lengths.sum() if max_staleness else 0)
    chunk = sizes.chunk_lengths[0]
    of_chunk = network.seconds(network.of_decoding_layers(model, chunk, decoding), target)
    collectives += filled / copies / chunk * of_chunk
    collectives += network.seconds(network.of_weight_copy(model, sampler.runtime, decoding), target)

    read, grid_steps = _cache_reads(arch, prompts, lengths, sizes.page, decoding) / copies
    return Cost(
        pass_flops(model, groups),
        {
            "filling the cache": filled * token_flops / peak,
            "weights": weights,
            "reading the cache": read / chip.bandwidth,
            "kernels' steps": grid_steps * GRID_STEP_SECONDS,
            "network": collectives,
        },
    )


def _cache_reads(
    arch: Architecture, prompts: np.ndarray, lengths: np.ndarray, page: int, decoding: Runtime
) -> np.ndarray:
    """Returns the bytes that decoding moves in one shard's cache, and the paged kernel's steps.

    A response reads its own pages at every token, and a group its prompt's until the last ends or
    the window has passed them. A recurrent state is read twice, and then written.
    """
    totals, longest, costs = np.zeros(2), lengths.max(1), layer_page_bytes(arch, page, decoding)
    for kind, cost in zip((own.mixer for own in arch.kinds), costs, strict=True):
        if not isinstance(kind, AttentionKind):
            totals[0] += 3 * cost * lengths.sum()
            continue
        window, cost = kind.spec.window, cost or costs[kind.keys_from or 0]
        in_groups, own, in_prompts = (
            keys_seen(x, window) for x in (prompts + longest, longest, prompts)
        )
        totals[0] += (keys_seen(lengths, window) + in_groups - own - in_prompts) * cost / page
        if decoding.attention == "splash":
            heads = _own(cached_heads(arch, kind, decoding), decoding)
            span, reach = page * pages_a_step(heads, kind.head_size), window or np.inf
            within = np.minimum(lengths, reach)
            whole, rest = np.divmod(within, span)
            totals[1] += (span * whole * (whole + 1) / 2 + rest * (whole + 1)).sum()
            totals[1] += (lengths - within).sum() * -(-(window + page) // span)
            totals[1] += -(-np.minimum(prompts, reach) // span) @ np.minimum(longest, reach)
    return totals


def _decoding_steps(
    lengths: np.ndarray, sizes: Sizes, copies: int, max_staleness: int
) -> Mapping[int, float]:
    """Returns how many tokens are decoded at each compiled number of slots."""
    if max_staleness:  # The slots stay full, and a long response is spread over several steps.
        steps = max(lengths.max() / (1 + max_staleness), lengths.sum() / copies / sizes.slots)
        return {sizes.slots: steps}
    free_at, changes = [0] * (copies * sizes.slots), collections.Counter[int]()
    for length in lengths.tolist():
        start = free_at[0]
        heapq.heapreplace(free_at, start + length + -length % BURST)
        changes[start] += 1
        changes[start + length] -= 1
    live = np.cumsum([changes[step] for step in range(max(changes))])
    widths = np.sort(sizes.widths)
    return collections.Counter(widths[np.searchsorted(widths, live / copies)].tolist())


def _peak(model: Decoder, runtime: Runtime, target: Topology) -> float:
    """Returns the slice's FLOPs a second, less what it repeats if its heads can't be split."""
    arch, tensor = model.arch, runtime.mesh.shape["tensor"]
    attention = sum(mixer_weights(arch, kind) for kind in arch.attention_kinds)
    repeated = (tensor - 1) * attention / applied_weights(arch) if arch.heads % tensor else 0
    return target.devices * target.chip.flops / (1 + repeated)


def _own(heads: int, runtime: Runtime) -> int:
    """Returns how many of these heads one device computes."""
    return heads // runtime.mesh.shape["tensor"] if runtime.splits(heads, "heads") else heads


def needed_block_count(
    plan: MicrobatchPlan, groups: Sequence[EncodedGroup], kind: AttentionKind
) -> int:
    """Returns the packed kernel's steps for one head, in a microbatch's first row."""
    block, at = block_size(plan.length, kind.head_size), 0
    reach = -(-(kind.spec.window or plan.length) // block)  # In blocks.
    count = -(-plan.length // block)
    # As in the kernel, the keys that responses read of their prompts are listed apart.
    prompts, in_own = np.zeros((2, count, count), bool)

    def blocks(length: int) -> slice:
        return slice(at // block, -(-(at + length) // block))

    for group, units in plan.rows[0].items():
        prompt = blocks(len(groups[group].prompt))
        in_own[prompt, prompt], at = True, at + len(groups[group].prompt)
        for i in sorted(set().union(*units)):
            own = blocks(len(groups[group].responses[i]))
            in_own[own, own] = True
            prompts[own, prompt][: reach + 1, -reach - 1 :] = True
            at += len(groups[group].responses[i])
    return int(prompts.sum() + np.triu(np.tril(in_own), -reach).sum())
