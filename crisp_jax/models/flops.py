"""Counts the multiplications and additions that a pass over groups needs.

Masked attention scores and recomputation are not counted: this is the useful work.
"""

from typing import Any

from jaxtyping import Array, Float

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.group import Group


def layer_weights(arch: Architecture) -> int:
    """The entries of one block's matrices."""
    return arch.width * (2 * (arch.heads + arch.kv_heads) * arch.head_size + 3 * arch.mlp_width)


def group_flops(
    arch: Architecture,
    shape: tuple[Any, int, Any],
    *,
    logits: bool,
    trained_layers: int = 0,
    adapters: bool = False,
) -> Any:
    """The FLOPs for one group of `shape` = (P, G, R), with a backward pass through some layers.

    With `adapters` no weight has a gradient, and the adapters' own small products are left out.
    """
    P, G, R = shape
    seen = P * (P + 1) / 2 + G * R * (P + (R + 1) / 2)
    products = (P + G * R) * float(2 * layer_weights(arch))
    attention = seen * float(4 * arch.heads * arch.head_size)
    head = G * R * float(2 * arch.width * arch.vocab_size * logits)
    head_passes = 1 + (trained_layers > 0) + (trained_layers == arch.layers and not adapters)
    backward = trained_layers * ((2 - adapters) * products + 2 * attention)
    return arch.layers * (products + attention) + backward + head_passes * head


def batch_flops(model: Decoder, group: Group, *, backward: bool = False) -> Float[Array, ""]:
    """The FLOPs for a batch's real tokens, without its padding."""

    def flops(*shape: Any) -> Array:
        return group_flops(
            model.arch,
            shape,
            logits=model.score is None,
            trained_layers=model.trained_layers * backward,
            adapters=model.has_adapters,
        )

    P, R = group.prompt.length[:, None].astype(float), group.responses.length.astype(float)
    return flops(P, 0, 0).sum() + (flops(P, 1, R) - flops(P, 0, 0)).sum()
