"""Computes log-probabilities from hidden states, with only a chunk of the logits in memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from crisp_jax.models.kernels.softmax import cap_slope, capped
from crisp_jax.models.products import project
from crisp_jax.models.truncation import truncate
from crisp_jax.parallel.runtime import Runtime

State = TypeVar("State")
_MASKED = -1e30  # Finite, so that a position where no token is allowed gives no NaN.


class Allowed(NamedTuple):
    """At each place, the tokens whose entry in row `state` of `needs` is less than `room`."""

    needs: UInt8[Array, "states V"]
    state: Int[Array, "N T"]
    room: Int[Array, "N T"]

    def at(self, take: Callable[[Array], Array]) -> "Allowed":
        return Allowed(self.needs, take(self.state), take(self.room))

    def mask(self, logits: Float[Array, "N T V"]) -> Float[Array, "N T V"]:
        room = self.room.astype(self.needs.dtype)
        return jnp.where(self.needs[self.state] < room[..., None], logits, _MASKED)


class Scaling(NamedTuple):
    """The settings that turn logits into the distribution that is sampled."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    cap: float = 0.0
    suppressed_ids: tuple[int, ...] = ()

    @property
    def truncates(self) -> bool:
        return bool(self.top_k) or self.top_p < 1


def to_logits(
    hidden: Float[Array, "N T D"],
    unembedding: Float[Array, "V D"],
    runtime: Runtime,
    cap: float = 0.0,
) -> Float[Array, "N T V"]:
    """Returns f32 logits, soft-capped at `cap` unless that is 0."""
    logits = project(hidden, unembedding, runtime, dtype="float32")
    return runtime.constrain(capped(logits, cap), "batch", None, "vocab")


def suppress(logits: Float[Array, "N T V"], ids: Sequence[int]) -> Float[Array, "N T V"]:
    """Returns the logits with these tokens masked, as transformers' `suppress_tokens` does."""
    if not len(ids):
        return logits
    return jnp.where(jnp.isin(jnp.arange(logits.shape[-1]), jnp.asarray(ids)), _MASKED, logits)


def chunked_log_probs(
    hidden: Float[Array, "N T D"],
    targets: Int[Array, "N T"],
    count: Int[Array, ""],
    unembedding: Float[Array, "V D"],
    scaling: Scaling,
    runtime: Runtime,
    allowed: Allowed | None = None,
) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
    """Returns the log-probabilities and the entropies of each row's first `count` targets.

    Logits are computed for `runtime.logit_chunk` tokens at a time, and again in the backward pass.
    Under top-k or top-p, the softmax is normalised over the tokens that are kept. Rounding or an
    update can push a target out of those; it has the same normaliser, and so stays finite.
    """
    T = targets.shape[1]
    sizes = _chunk_sizes(T, runtime)
    padding = (0, 0), (0, -T % sizes[-1])
    hidden, targets = jnp.pad(hidden, (*padding, (0, 0))), jnp.pad(targets, padding)
    allowed = allowed.at(lambda x: jnp.pad(x, padding)) if allowed else None
    # The table is rounded while it is still sharded, which halves what is gathered.
    unembedding = runtime.constrain(unembedding.astype(hidden.dtype), "vocab", "embed")
    log_probs, entropy = _log_probs(
        hidden, unembedding, targets, count, allowed, scaling, sizes, runtime
    )
    return log_probs[:, :T], entropy[:, :T]


def _chunk_sizes(T: int, runtime: Runtime) -> tuple[int, ...]:
    """Returns the chunk sizes to use in turn: whole chunks, then quarters for the remainder."""
    quarter = runtime.logit_chunk // 4
    if quarter < 32:  # Too few tokens for an efficient product.
        return (min(T, runtime.logit_chunk),)
    return (4 * quarter, quarter) if 4 * quarter <= T else (min(T, quarter),)


def _over_chunks(
    visit: Callable[[State, Callable, Callable], State],
    state: State,
    count: Array,
    sizes: tuple[int, ...],
) -> State:
    """Folds `visit(state, take, put)` over the chunks that hold the first `count` tokens.

    `take(x)` returns the present chunk of `x`, and `put(x, part)` returns `x` with it replaced.
    """

    def one(size: int, start: Array, i: Array, state: State) -> State:
        at = start + i * size
        return visit(
            state,
            lambda x: jax.lax.dynamic_slice_in_dim(x, at, size, 1),
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, at, 1),
        )

    start, end = jnp.zeros_like(count), count + -count % sizes[-1]
    for size in sizes:
        chunks = (end - start) // size
        state = jax.lax.fori_loop(0, chunks, functools.partial(one, size, start), state)
        start += chunks * size
    return state


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def _log_probs(
    hidden: Array,
    unembedding: Array,
    targets: Array,
    count: Array,
    allowed: Allowed | None,
    scaling: Scaling,
    sizes: tuple[int, ...],
    runtime: Runtime,
) -> tuple[Array, Array]:
    """This has a custom gradient, since JAX can't differentiate a loop of dynamic length."""
    unembedding = runtime.constrain(unembedding, "vocab")
    found = _log_probs_and_residuals(
        hidden, unembedding, targets, count, allowed, scaling, sizes, runtime
    )
    return found[0], found[1]


def _log_probs_and_residuals(
    hidden: Array,
    unembedding: Array,
    targets: Array,
    count: Array,
    allowed: Allowed | None,
    scaling: Scaling,
    sizes: tuple[int, ...],
    runtime: Runtime,
) -> tuple[Array, ...]:
    """Returns log-probabilities, entropies, log-normalisers, and top-k or top-p's cutoff logits."""

    def visit(results: tuple, take: Callable, put: Callable) -> tuple:
        logits = _chunk_logits(take, hidden, unembedding, allowed, scaling, runtime)
        top = logits.max(-1)
        shifted = logits - top[..., None]
        weights, cutoff = jnp.exp(shifted), top
        if scaling.truncates:
            weights = truncate(weights, top_k=scaling.top_k, top_p=scaling.top_p)
            cutoff = _cutoff(logits, weights > 0)
        total = weights.sum(-1)
        if runtime.platform == "cpu" and runtime.mesh.shape["tensor"] == 1:
            chosen = jnp.take_along_axis(shifted, take(targets)[..., None], axis=-1)[..., 0]
            expected = jnp.vecdot(weights, shifted)
        else:  # A masked sum, since indexing a sharded vocabulary would all-gather the logits.
            chosen = jnp.sum(shifted * _one_hot(take(targets), logits), -1)
            expected = jnp.sum(weights * shifted, -1)
        log_total = jnp.log(total)
        parts = chosen - log_total, log_total - expected / total, top + log_total, cutoff
        return tuple(map(put, results, parts))

    zeros = runtime.constrain(jnp.zeros(targets.shape), "batch")
    return _over_chunks(visit, (zeros,) * 4, count, sizes)


def _chunk_logits(
    take: Callable,
    hidden: Array,
    unembedding: Array,
    allowed: Allowed | None,
    scaling: Scaling,
    runtime: Runtime,
) -> Array:
    """Returns a chunk's scaled and masked logits, which both passes must compute alike."""
    logits = to_logits(take(hidden), unembedding, runtime, scaling.cap) / scaling.temperature
    logits = suppress(logits, scaling.suppressed_ids)
    return allowed.at(take).mask(logits) if allowed else logits


def _cutoff(logits: Array, is_kept: Array) -> Array:
    """Returns a value halfway between the kept logits and the rest, which rounding won't cross."""
    least = logits.min(-1, where=is_kept, initial=jnp.inf)
    return (least + logits.max(-1, where=~is_kept, initial=_MASKED)) / 2


def _forward(*inputs: Any) -> tuple[tuple[Array, Array], tuple]:
    """Gathers the table here, since a constraint outside would gather its gradient too."""
    hidden, table, *rest = jax.custom_derivatives.custom_vjp_primal_tree_values(inputs[:5])
    arrays = hidden, inputs[-1].constrain(table, "vocab"), *rest
    log_probs, entropy, normaliser, cutoff = _log_probs_and_residuals(*arrays, *inputs[5:])
    return (log_probs, entropy), (*arrays, normaliser, cutoff, entropy)


def _backward(
    scaling: Scaling, sizes: tuple[int, ...], runtime: Runtime, saved: tuple, grads: tuple
) -> tuple[Array, Array, None, None, None]:
    hidden, unembedding, targets, count, allowed, normaliser, cutoff, entropy = saved
    d_log_probs, d_entropy = (
        None if isinstance(grad, jax.custom_derivatives.SymbolicZero) else grad for grad in grads
    )

    def visit(sums: tuple[Array, Array], take: Callable, put: Callable) -> tuple[Array, Array]:
        logits = _chunk_logits(take, hidden, unembedding, allowed, scaling, runtime)
        log_p = logits - take(normaliser)[..., None]
        p, d_logits = jnp.exp(log_p), jnp.zeros(())
        if scaling.truncates:
            p = jnp.where(logits >= take(cutoff)[..., None], p, 0)
        if d_log_probs is not None:
            d_logits = (_one_hot(take(targets), logits) - p) * take(d_log_probs)[..., None]
        if d_entropy is not None:  # Only a loss with an entropy bonus pays for this.
            d_logits -= p * (log_p + take(entropy)[..., None]) * take(d_entropy)[..., None]
        if scaling.cap:
            d_logits *= cap_slope(logits * scaling.temperature, scaling.cap)
        d_logits = (d_logits / scaling.temperature).astype(hidden.dtype)
        # On a CPU a transpose is a copy, so the narrower operand is the one to transpose.
        hidden_t = jax.lax.optimization_barrier(take(hidden).mT)
        d_table = sums[1] + jnp.matmul(hidden_t, d_logits, preferred_element_type=jnp.float32)
        return put(sums[0], d_logits @ unembedding), by_row(d_table)

    def by_row(d_table: Array) -> Array:
        """Each batch shard keeps its own sum, so that the sums are reduced only once."""
        return runtime.constrain(d_table, "batch", None, "vocab")

    zeros = jnp.zeros_like(hidden), by_row(jnp.zeros((len(hidden), *unembedding.T.shape)))
    d_hidden, d_table = _over_chunks(visit, zeros, count, sizes)
    return d_hidden, _summed(d_table.astype(unembedding.dtype), runtime).T, None, None, None


def _summed(tables: Float[Array, "N D V"], runtime: Runtime) -> Float[Array, "D V"]:
    """Returns the sum over batch shards. Only a scattered share goes over the data axis."""
    if len(tables) != runtime.batch_shards or not runtime.splits(tables.shape[1], "embed"):
        return tables.sum(0)

    def on_device(own: Array) -> Array:
        return jax.lax.psum(jax.lax.psum_scatter(own[0], "fsdp", tiled=True), "data")

    by_row = runtime.spec(tables, "batch", None, "vocab")
    summed = runtime.sharding(tables.shape[1:], ("embed", "vocab")).spec
    return runtime.on_each_device(on_device, (by_row,), summed)(tables)


def _one_hot(targets: Array, logits: Array) -> Array:
    return jnp.arange(logits.shape[-1]) == targets[..., None]


_log_probs.defvjp(_forward, _backward, symbolic_zeros=True)
