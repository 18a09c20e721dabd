"""From hidden states to log-probabilities, without ever holding all the logits."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from crisp_jax.models.products import project
from crisp_jax.parallel.runtime import Runtime

_NORMALISER = "log_normaliser"


def to_logits(
    hidden: Float[Array, "B T D"], unembedding: Float[Array, "V D"], runtime: Runtime
) -> Float[Array, "B T V"]:
    logits = project(hidden, unembedding, runtime, dtype="float32")
    return runtime.constrain(logits, "batch", None, "vocab")


def chunked_log_probs(
    hidden: Float[Array, "B T D"],
    targets: Int[Array, "B T"],
    unembedding: Float[Array, "V D"],
    temperature: float,
    runtime: Runtime,
) -> tuple[Float[Array, "B T"], Float[Array, "B T"]]:
    """Each target's log-probability, and the entropy at its place, which has no gradient.

    Logits are made for `runtime.logit_chunk` tokens at a time, and again in the backward pass.
    """
    B, T = targets.shape
    chunks = -(-T // max(1, runtime.logit_chunk * runtime.batch_shards // B))
    size = -(-T // chunks)
    unembedding = runtime.constrain(unembedding, "vocab")

    def one_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return _log_probs(
            to_logits(chunk[0], unembedding, runtime) / temperature, chunk[1], runtime
        )

    def to_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, chunks * size - T)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(B, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def from_chunks(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(B, -1)[:, :T]

    keep = jax.checkpoint_policies.save_only_these_names(_NORMALISER)
    log_probs, entropy = jax.lax.map(
        jax.checkpoint(one_chunk, policy=keep), (to_chunks(hidden), to_chunks(targets))
    )
    return from_chunks(log_probs), from_chunks(entropy)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _log_probs(logits: Array, targets: Array, runtime: Runtime) -> tuple[Array, Array]:
    """Its own gradient, one_hot - softmax, needs no second sum over the vocabulary."""
    return _forward(logits, targets, runtime)[0]


def _forward(
    logits: Array, targets: Array, runtime: Runtime
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
    top = logits.max(-1, keepdims=True)
    shifted = logits - top
    weights = jnp.exp(shifted)
    total = weights.sum(-1)
    if runtime.platform == "cpu" and runtime.mesh.shape["tensor"] == 1:
        chosen = jnp.take_along_axis(shifted, targets[..., None], axis=-1)[..., 0]
        expected = jnp.vecdot(weights, shifted)
    else:  # A masked sum, because a gather across a sharded vocabulary would collect the logits.
        chosen = jnp.sum(shifted * _one_hot(targets, logits), -1)
        expected = jnp.sum(weights * shifted, -1)
    normaliser = checkpoint_name(top + jnp.log(total)[..., None], _NORMALISER)
    results = chosen - jnp.log(total), jnp.log(total) - expected / total
    return results, (logits, targets, normaliser)


def _backward(
    _: Runtime, saved: tuple[Array, Array, Array], grads: tuple[Array, Array]
) -> tuple[Array, None]:
    logits, targets, normaliser = saved
    return grads[0][..., None] * (_one_hot(targets, logits) - jnp.exp(logits - normaliser)), None


def _one_hot(targets: Array, logits: Array) -> Array:
    return jnp.arange(logits.shape[-1]) == targets[..., None]


_log_probs.defvjp(_forward, _backward)
