"""Group attention: each response sees the shared prompt and itself, and no other response."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.models.products import batched_product
from crisp_jax.models.splash import splash_attention
from crisp_jax.parallel.runtime import Runtime

SOFTMAX_ROWS = "softmax_rows"  # Names each row's maximum and sum, for a remat policy.
_MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


class KeysAndValues(NamedTuple):
    """Of L tokens, laid out as the right-hand sides of attention's two products.

    The rows are [B, Hkv] for prompts and [B, Hkv, G] for responses, whose three may be merged.
    """

    keys: Float[Array, "*rows K L"]
    values: Float[Array, "*rows L K"]

    @classmethod
    def of(
        cls, k: Float[Array, "B *G L Hkv K"], v: Float[Array, "B *G L Hkv K"]
    ) -> "KeysAndValues":
        return cls(jnp.moveaxis(k, -2, 1).mT, jnp.moveaxis(v, -2, 1))


def group_attention(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T Hkv K"],
    v: Float[Array, "B T Hkv K"],
    prompt_length: Int[Array, " B"],
    shape: tuple[int, int, int],
    runtime: Runtime,
) -> Float[Array, "B T H K"]:
    """Attention over rows of a prompt and its responses, with `shape` = (P, G, R).

    Both are padded on the right, so causality hides all padding but the prompt's from a response.
    """
    if runtime.attention == "splash":
        return splash_attention(q, k, v, prompt_length, shape, runtime)
    P, G, R = shape
    prompt = _causal_attention(q[:, :P], k[:, :P], v[:, :P], runtime)
    if not G:
        return prompt

    def per_response(x: Array) -> Array:
        return x[:, P:].reshape(len(x), G, R, *x.shape[2:])

    responses = response_attention(
        per_response(q),
        KeysAndValues.of(k[:, :P], v[:, :P]),
        KeysAndValues.of(per_response(k), per_response(v)),
        prompt_length,
        jnp.tri(R, dtype=bool),
        runtime,
    )
    return jnp.concatenate([prompt, responses.reshape(len(q), G * R, *q.shape[2:])], axis=1)


def response_attention(
    q: Float[Array, "B G Q H K"],
    prompt: KeysAndValues,
    own: KeysAndValues,
    prompt_length: Int[Array, " B"],
    own_mask: Bool[Array, "Q R"],
    runtime: Runtime,
) -> Float[Array, "B G Q H K"]:
    """One softmax over the group's single copy of the prompt and each response's own tokens."""
    real = jnp.arange(prompt.keys.shape[-1]) < prompt_length[:, None]
    return _attend(q, [(prompt, real[:, None, None, None, None]), (own, own_mask)], runtime)


def _causal_attention(q: Array, k: Array, v: Array, runtime: Runtime) -> Array:
    """The prompt's attention to itself: the one part whose mask cuDNN's kernel can express."""
    _, P, _, K = q.shape
    if runtime.attention == "fused":
        cudnn = runtime.platform == "gpu" and q.dtype == jnp.bfloat16 and K <= 128 and K % 8 == 0
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation="cudnn" if cudnn else "xla"
        )
    return _attend(q[:, None], [(KeysAndValues.of(k, v), jnp.tri(P, dtype=bool))], runtime)[:, 0]


def _attend(
    q: Float[Array, "B G Q H K"],
    parts: Sequence[tuple[KeysAndValues, Bool[Array, "#B #Hkv #G #N #Q L"]]],
    runtime: Runtime,
) -> Float[Array, "B G Q H K"]:
    """One softmax over the tokens of all parts, each with its mask. N queries share a key head."""
    B, G, Q, H, K = q.shape
    q = q.reshape(B, G, Q, parts[0][0].keys.shape[1], -1, K).transpose(0, 3, 1, 4, 2, 5) * K**-0.5

    def times(x: Float[Array, "B Hkv G N Q _"], side: Array) -> Float[Array, "B Hkv G N Q _"]:
        rows = x.reshape(*side.shape[:-2], -1, x.shape[-1])
        return batched_product(rows, side, runtime).reshape(*x.shape[:-1], -1)

    scores = [jnp.where(mask, times(q, part.keys), _MASKED) for part, mask in parts]
    top = functools.reduce(jnp.maximum, [jax.lax.stop_gradient(x).max(-1) for x in scores])
    top = checkpoint_name(top, SOFTMAX_ROWS)
    weights = [jnp.exp(x - top[..., None]) for x in scores]
    total = checkpoint_name(sum(x.sum(-1) for x in weights), SOFTMAX_ROWS)
    mixed = sum(times(x, part.values) for x, (part, _) in zip(weights, parts, strict=True))
    mixed = (mixed / total[..., None]).astype(q.dtype)
    return mixed.transpose(0, 2, 4, 1, 3, 5).reshape(B, G, Q, H, K)
