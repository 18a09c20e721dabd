"""What a step costs, worked out from shapes. The compiler's memory figure replaces ours."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from ml_collections import ConfigDict

from crisp_jax.data.collate import Shape
from crisp_jax.models.architecture import Architecture
from crisp_jax.models.flops import group_flops, layer_weights
from crisp_jax.parallel.runtime import Runtime


class Cost(NamedTuple):
    flops: float  # Of one step, on all chips.
    scratch_bytes: float  # What one chip needs while the step runs, beside what stays on it.
    streamed_bytes: float = 0  # What one chip reads from its memory while decoding.


def training(
    arch: Architecture,
    shape: Shape,
    section: ConfigDict,
    trained_bytes: int,
    runtime: Runtime,
    *,
    logits: bool,
) -> Cost:
    layers = min(section.train_layers or arch.layers, arch.layers)
    rows = _rows(section.batch_size, section.micro_batch_size, runtime.batch_shards)
    tensor, (P, G, R) = runtime.mesh.shape["tensor"], shape
    working = _layer_bytes(arch, shape, rows, runtime)
    inputs = rows * (P + G * R) * arch.width * _size(runtime) / tensor
    kept = {"full": inputs, "cheap": working / 2, "none": working}[runtime.remat]
    vocabulary = (2 * arch.width + 3 * runtime.logit_chunk * logits) * arch.vocab_size * 4 / tensor
    adapters = bool(section.lora_rank)
    flops = group_flops(arch, shape, logits=logits, trained_layers=layers, adapters=adapters)
    return Cost(
        section.batch_size * flops,
        2.5 * trained_bytes + layers * kept + 2 * working + vocabulary,
    )


def policy_update(
    arch: Architecture, shape: Shape, grpo: ConfigDict, trained_bytes: int, runtime: Runtime
) -> Cost:
    cost = training(arch, shape, grpo, trained_bytes, runtime, logits=True)
    several = grpo.updates_per_rollout > 1 or 0 < grpo.minibatch_size < grpo.batch_size
    forward = (bool(grpo.kl_weight) + several) * group_flops(arch, shape, logits=True)
    return cost._replace(flops=cost.flops * grpo.updates_per_rollout + grpo.batch_size * forward)


def scoring(
    scorers: Sequence[tuple[Architecture, Shape]], grpo: ConfigDict, runtime: Runtime
) -> Cost:
    rows = _rows(grpo.batch_size, grpo.score_micro_batch_size, runtime.batch_shards)
    return Cost(
        grpo.batch_size * sum(group_flops(arch, shape, logits=False) for arch, shape in scorers),
        max(_layer_bytes(arch, shape, rows, runtime) for arch, shape in scorers),
    )


def rollout(arch: Architecture, shape: Shape, grpo: ConfigDict, runtime: Runtime) -> Cost:
    tensor, (P, G, R) = runtime.sampling_tensor, shape
    replicas = runtime.mesh.size // tensor
    rows = _rows(grpo.batch_size, grpo.rollout_micro_batch_size, replicas)
    entries = arch.layers * layer_weights(arch) + (2 - arch.tied) * arch.vocab_size * arch.width
    weights = entries * _size(runtime) / tensor
    heads = arch.kv_heads / tensor if arch.kv_heads % tensor == 0 else arch.kv_heads
    cache = rows * (P + G * R) * arch.layers * 2 * heads * arch.head_size * _size(runtime)
    return Cost(
        grpo.batch_size * group_flops(arch, shape, logits=True),
        1.25 * weights + cache,
        (weights + cache) * R * grpo.batch_size / replicas / rows,
    )


def _size(runtime: Runtime) -> int:
    return jnp.dtype(runtime.dtype).itemsize


def _rows(batch_size: int, micro_size: int, shards: int) -> float:
    return max(1, min(micro_size or batch_size, batch_size) / shards)


def _layer_bytes(arch: Architecture, shape: Shape, rows: float, runtime: Runtime) -> float:
    """One layer's activations on one chip."""
    P, G, R = shape
    split = 3 * arch.mlp_width + 4 * (arch.heads + arch.kv_heads) * arch.head_size
    if runtime.attention != "splash":
        split += 4 * arch.heads * (P + R)
    per_token = split / runtime.mesh.shape["tensor"] + 4 * arch.width
    return rows * (P + G * R) * per_token * _size(runtime)
