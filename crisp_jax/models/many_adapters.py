"""Lets each token of a batch use its own LoRA adapter, of several that adapt one frozen model.

The adapters are joined along their rank into one, and a token's activations are zeroed at the other
adapters' ranks. That takes two dense products, and reads each adapter once for the whole batch.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from crisp_jax.models.decoder import M, Weights, copy_modules
from crisp_jax.models.linear import Linear


def joined_adapters(adapters: Sequence[Mapping[str, Array]]) -> Weights:
    """Returns the weights of one adapter that has the ranks of all of these, in their order."""
    return {
        name: jnp.concatenate([own[name] for own in adapters], -2 if name.endswith("_a") else -1)
        for name in adapters[0]
    }


def choosing_adapters(model: M, chosen: Int[Array, "B T"], count: int) -> M:
    """Returns a copy of a model with `count` joined adapters, in which each token uses its own."""
    if count == 1:
        return model
    model = copy_modules(model)
    for _, node in list(nnx.iter_modules(model)):
        if isinstance(node, Linear) and node.lora_a is not None:
            owners = jnp.arange(count).repeat(node.lora_a.shape[-2] // count)
            node.lora_mask = nnx.data(chosen[..., None] == owners)
    return model
