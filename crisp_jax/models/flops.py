"""Counts the multiplications and additions that a pass over groups needs.

Masked attention scores and recomputation are not counted: this is the useful work. A sliding
window is taken to hold the whole sequence.
"""

from collections.abc import Iterable

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder


def layer_weights(arch: Architecture) -> int:
    """The entries of one block's matrices that a token meets."""
    mlp = 3 * arch.mlp_width * arch.chosen_experts + arch.experts
    return arch.width * (2 * (arch.heads + arch.kv_heads) * arch.head_size + mlp)


def pass_flops(model: Decoder, groups: Iterable[EncodedGroup], *, backward: bool = False) -> float:
    """The FLOPs for the real tokens of those groups that have a response.

    With adapters no weight has a gradient, and the adapters' own small products are left out.
    """
    tokens = in_responses = seen = 0.0
    for prompt, responses, _ in groups:
        P, lengths = len(prompt), [len(ids) for ids in responses]
        if any(lengths):
            tokens += P + sum(lengths)
            in_responses += sum(lengths)
            seen += P * (P + 1) / 2 + sum(n * (P + (n + 1) / 2) for n in lengths)
    arch, trained = model.arch, model.trained_layers if backward else 0
    products = tokens * 2 * layer_weights(arch)
    attention = seen * 4 * arch.heads * arch.head_size
    head = in_responses * 2 * arch.width * arch.vocab_size if model.score is None else 0
    # Going back, a product is done once for its input, and once more if its weight is trained.
    back = 1 if model.has_adapters else 2
    head_back = back if trained == arch.layers else min(trained, 1)
    going_back = trained * (back * products + 2 * attention) + head_back * head
    return arch.layers * (products + attention) + head + going_back
