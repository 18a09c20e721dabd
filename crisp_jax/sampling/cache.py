"""Decoding with a KV cache that holds one copy of each group's prompt."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from crisp_jax.models.attention import KeysAndValues, group_attention, response_attention
from crisp_jax.models.decoder import Decoder, map_weights, without_adapters
from crisp_jax.models.group import Tokens, last_token
from crisp_jax.models.layers import Block, RMSNorm, Rotary
from crisp_jax.parallel.runtime import Runtime


class DecodingWeights(NamedTuple):
    """A model's weights in the compute dtype, a layer apiece, laid out for decoding."""

    embedding: Float[Array, "V D"]
    blocks: list[Block]
    norm: RMSNorm
    unembedding: Float[Array, "V D"]


def lay_out(model: Decoder, decoding: Runtime) -> DecodingWeights:
    """Copies the weights once a rollout, so that no token has to gather or slice them."""
    model = without_adapters(model, merge=True)

    def place(weight: Array, axes: tuple[str | None, ...]) -> Array:
        return decoding.constrain(weight.astype(decoding.dtype), *axes)

    def block(stack: Block, i: int) -> Block:
        return map_weights(lambda _, v: place(v[i], v.axes[1:]), stack)

    stacks = zip(model.stacks, model.depths, strict=True)
    blocks = [block(stack, i) for stack, depth in stacks for i in range(depth)]
    embedding = place(model.embed_tokens.weight[...], ("vocab",))
    unembedding = embedding if model.lm_head is None else place(model.unembedding, ("vocab",))
    # The barrier stops XLA from moving this work into the decoding loop.
    blocks = jax.lax.optimization_barrier(blocks)
    return DecodingWeights(embedding, blocks, model.norm, unembedding)


def prefill(
    model: Decoder, prompt: Tokens, runtime: Runtime
) -> tuple[Float[Array, "B D"], list[KeysAndValues]]:
    """Each prompt's last hidden state, and each layer's keys and values."""
    B, P = prompt.ids.shape

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, KeysAndValues]:
        mixed = group_attention(q, k, v, prompt.length, (P, 0, 0), runtime)
        return mixed, KeysAndValues.of(k, v)

    hidden, (k, v) = model(prompt.ids, jnp.broadcast_to(jnp.arange(P), (B, P)), attend, runtime)
    decoding = runtime.for_decoding()
    k, v = (decoding.constrain(x, None, "batch", "heads") for x in (k, v))
    cache = jax.lax.optimization_barrier(list(map(KeysAndValues, k, v)))
    return last_token(hidden, prompt.length), cache


def empty_cache(
    prompt_cache: list[KeysAndValues], G: int, R: int, decoding: Runtime
) -> list[KeysAndValues]:
    """Room for each layer's response keys and values."""
    like = prompt_cache[0].values
    B, heads, _, K = like.shape
    # XLA's CPU backend copies the whole cache for each token if it has an axis of size 1.
    rows = (
        (B * heads * G,)
        if decoding.platform == "cpu" and decoding.mesh.size == 1
        else (B, heads, G)
    )
    values = decoding.constrain(jnp.zeros((*rows, R, K), like.dtype), "batch", "heads")
    return [KeysAndValues(values.mT, values)] * len(prompt_cache)


def decode_token(
    weights: DecodingWeights,
    tokens: Int[Array, "B G"],
    index: Int[Array, ""],
    rotary: Rotary,
    prompt_length: Int[Array, " B"],
    prompt_cache: list[KeysAndValues],
    cache: list[KeysAndValues],
    decoding: Runtime,
) -> tuple[Float[Array, "B G D"], list[KeysAndValues]]:
    """Feeds every response its token number `index`."""
    seen = (jnp.arange(cache[0].keys.shape[-1]) <= index)[None]

    def write(old: Array, new: Array, axis: int) -> Array:
        new = new.swapaxes(1, 2).reshape(*old.shape[:-2], -1)
        new = jax.lax.dynamic_update_index_in_dim(old, new, index, old.ndim + axis)
        return decoding.constrain(new, "batch", "heads")

    def attend(
        shared: KeysAndValues, own: KeysAndValues, q: Array, k: Array, v: Array
    ) -> tuple[Array, KeysAndValues]:
        own = KeysAndValues(write(own.keys, k, -1), write(own.values, v, -2))
        mixed = response_attention(q[:, :, None], shared, own, prompt_length, seen, decoding)
        return mixed[:, :, 0], own

    x, updated = decoding.constrain(weights.embedding[tokens], "batch"), []
    for block, shared, own in zip(weights.blocks, prompt_cache, cache, strict=True):
        x, own = block(x, rotary, functools.partial(attend, shared, own), decoding)
        updated.append(own)
    return decoding.constrain(weights.norm(x), "batch"), updated
