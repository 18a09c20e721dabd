"""Counts the FLOPs of a forward or backward pass, for model FLOPs utilisation (MFU).

Only useful work counts, so masked attention scores and recomputation are left out. A recurrence
counts as if it took one token at a time.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from crisp_jax.models.architecture import Architecture, AttentionKind, LayerKind, MixerKind
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder


class _Forward(NamedTuple):
    """The FLOPs of a forward pass. The first two have one for each layer."""

    products: np.ndarray
    mixing: np.ndarray
    head: float


def mixer_weights(arch: Architecture, kind: MixerKind) -> int:
    """Returns the number of matrix entries in a layer's attention or recurrence."""
    if isinstance(kind, AttentionKind):
        keys = kind.kv_heads * kind.has_cache * (1 + kind.has_values)
        return arch.width * ((2 + arch.attention_gate) * arch.heads + keys) * kind.head_size
    values = kind.value_heads * (2 * kind.value_size + 2)
    return arch.width * (kind.key_heads * kind.channels + values)


def layer_weights(arch: Architecture, kind: LayerKind, *, all_experts: bool = False) -> int:
    """Returns the number of matrix entries in one layer that are applied to each token, or all."""
    columns = arch.mlp_matrices * kind.mlp_width + 3 * arch.per_layer_width
    if kind.has_experts and (experts := arch.experts):
        applied = experts.count if all_experts else experts.chosen
        columns += 3 * experts.width * applied + experts.count
    return mixer_weights(arch, kind.mixer) + arch.width * columns


def applied_weights(arch: Architecture) -> int:
    """Returns the number of matrix entries in all layers that are applied to each token."""
    return sum(layer_weights(arch, kind) for kind in arch.kinds)


def pass_flops(model: Decoder, groups: Iterable[EncodedGroup], *, backward: bool = False) -> float:
    """Returns the FLOPs for the non-padding tokens of the groups that have a response.

    With LoRA the base weights have no gradients, and the adapters' small products are left out.
    """
    layers, trained = model.arch.layers, model.trained_layers if backward else 0
    products, mixing, head = _forward_flops(model, groups)
    # The backward pass repeats a product for its input's gradient, and again for a trained
    # weight's.
    repeats = 1 if model.has_adapters else 2
    head_repeats = repeats if trained == layers else min(trained, 1)
    in_layers = (products + mixing).sum() + (repeats * products + 2 * mixing)[
        layers - trained :
    ].sum()
    return float(in_layers + (1 + head_repeats) * head)


def recomputed_flops(model: Decoder, groups: Iterable[EncodedGroup], remat: str) -> float:
    """Returns the FLOPs that a backward pass spends on what the forward pass didn't keep."""
    products, mixing, head = _forward_flops(model, groups)
    # Logits and attention's scores are never kept.
    again = mixing / 2 + {"none": 0, "cheap": mixing, "full": mixing + products}[remat]
    return float(again[model.arch.layers - model.trained_layers :].sum() + head)


def keys_seen(tokens: np.ndarray, window: int) -> float:
    """Returns how many keys the tokens of sequences of these lengths attend to, in all."""
    within = np.minimum(tokens, window) if window else tokens
    return float(np.sum(within * (within + 1.0) / 2 + (tokens - within) * float(window)))


def _forward_flops(model: Decoder, groups: Iterable[EncodedGroup]) -> _Forward:
    prompts, before, lengths = [], [], []
    for prompt, responses, _ in groups:
        if own := [len(ids) for ids in responses if len(ids)]:
            prompts.append(len(prompt))
            before += [len(prompt)] * len(own)
            lengths += own
    arch, tokens = model.arch, float(sum(prompts) + sum(lengths))

    def mixing(kind: MixerKind) -> float:
        if not isinstance(kind, AttentionKind):
            return tokens * 6 * kind.value_heads * kind.key_size * kind.value_size
        sequences = np.array(prompts), np.add(before, lengths), np.array(before)
        in_prompts, in_all, shared = (keys_seen(own, kind.spec.window) for own in sequences)
        return (in_prompts + in_all - shared) * 4 * arch.heads * kind.head_size

    by_kind = {
        kind: (tokens * 2 * layer_weights(arch, kind), mixing(kind.mixer))
        for kind in set(arch.kinds)
    }
    products, mixed = np.array([by_kind[kind] for kind in arch.kinds]).T
    head = sum(lengths) * 2.0 * arch.width * arch.vocab_size if model.score is None else 0
    return _Forward(products, mixed, head)
