"""A recurrent layer's cache: one state for each prompt and response, and the recurrence on it.

While slots decode, slot i has state i, so that each token updates the states where they lie.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from crisp_jax.models.architecture import Architecture, DeltaNetKind
from crisp_jax.models.delta_net import Projected, Taps
from crisp_jax.models.kernels import delta_rule
from crisp_jax.models.kernels.delta_rule import DeltaTokens, Paths
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.tables import NOWHERE, ChunkPages


class States(NamedTuple):
    """One layer's states. `cache.LayerCache` describes the methods."""

    matrices: Float[Array, "D*pages H R K V"]
    latest: Float[Array, "D*pages H taps-1 channels"]  # The convolution's last inputs.

    @classmethod
    def abstract(
        cls, arch: Architecture, kind: DeltaNetKind, pages: int, page: int, decoding: Runtime
    ) -> "States":
        heads = decoding.batch_shards * pages, kind.key_heads
        matrix = kind.values_per_key, kind.key_size, kind.value_size
        latest = kind.taps - 1, kind.channels
        return cls(
            decoding.abstract("float32", heads + matrix, "batch", "heads"),
            decoding.abstract(decoding.dtype, heads + latest, "batch", "heads"),
        )

    def in_slots(
        self, kind: DeltaNetKind, _: Any, length: Array, decoding: Runtime, *inputs: Any
    ) -> tuple[Array, "States"]:
        return _on_each_device(_in_slots, decoding, self, length > 0, *inputs)

    def in_chunk(
        self, kind: DeltaNetKind, chunk: ChunkPages, decoding: Runtime, *inputs: Any
    ) -> tuple[Array, "States"]:
        return _on_each_device(_in_chunk, decoding, self, chunk, *inputs)


def reordered(states: States, order: Int[Array, "D pages"], *, decoding: Runtime) -> States:
    """Returns the states in this order, which may repeat a prompt's for each of its responses."""

    def one_replica(states: States, order: Array) -> States:
        return jax.tree.map(lambda x: _at(x, order[0]), states)

    own, rows = decoding.spec(states.matrices, "batch", "heads"), decoding.spec(order, "batch")
    return decoding.on_each_device(one_replica, (own, rows), own)(states, order)


def _at(table: Array, index: Array) -> Array:
    """Returns those rows of the table, or zeros for `NOWHERE`."""
    return table.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.jit(static_argnums=(0, 1))  # So that it is traced once for all layers.
def _on_each_device(
    one_replica: Callable[..., tuple[Array, States]],
    decoding: Runtime,
    states: States,
    tables: Any,
    tokens: Projected,
    taps: Taps,
) -> tuple[Float[Array, "D T H R V"], States]:
    def on_device(states: States, inputs: Any, taps: Taps) -> tuple[Array, States]:
        output, states = one_replica(states, *jax.tree.map(lambda x: x[0], inputs), taps)
        return output[None].astype(tokens.x.dtype), states

    heads, rows = decoding.spec(tokens.x, "batch", None, "heads"), decoding.spec(tokens.x, "batch")
    own = decoding.spec(states.matrices, "batch", "heads")
    inputs = own, (rows, heads), decoding.spec(taps, "heads")
    return decoding.on_each_device(on_device, inputs, (heads, own))(states, (tables, tokens), taps)


def _in_slots(
    states: States, is_live: Array, tokens: Projected, taps: Taps
) -> tuple[Float[Array, "S H R V"], States]:
    """An idle slot's state may be another sequence's, and is left as it is."""
    S, K, is_live = len(is_live), states.matrices.shape[-2], is_live[:, None, None]
    before = states.latest[:S]
    latest = jnp.concatenate([before, tokens.x[:, :, None]], 2)
    g, beta = (jnp.where(is_live, x, 0) for x in (tokens.g, tokens.beta))
    inputs = DeltaTokens.convolved(jnp.unstack(latest, axis=2), taps, g, beta, K)
    matrices, output = delta_rule.one_step(states.matrices[:S], inputs)
    new = States(matrices, jnp.where(is_live[..., None], latest[:, :, 1:], before))
    return output, jax.tree.map(lambda old, own: old.at[:S].set(own), states, new)


def _in_chunk(
    states: States, chunk: ChunkPages, tokens: Projected, taps: Taps
) -> tuple[Float[Array, "T H R V"], States]:
    """Takes the groups in order, since each may go on from the state that an earlier one leaves."""
    groups, K, count_kept = chunk.groups, states.matrices.shape[-2], states.latest.shape[2]
    M, first = groups.members.shape[1], chunk.offset[groups.members[:, 0]]
    count, target = jnp.maximum(chunk.own_length - first, 0), chunk.own_pages[:, 0]
    of_prompt = jnp.where(groups.prompt_length > 0, groups.prompt_pages[:, 0], NOWHERE)
    source = jnp.where((first > 0) | (count == 0), target, of_prompt)
    x, g, beta = jax.tree.map(lambda x: x[groups.members], tokens)
    is_real = (jnp.arange(M) < count[:, None])[..., None, None]

    def with_earlier(table: Array, group: tuple) -> tuple[Array, Array]:
        source, target, count, x = group
        whole = jnp.concatenate([_at(table, source).swapaxes(0, 1), x])
        last = jax.lax.dynamic_slice_in_dim(whole, count, count_kept)
        return table.at[target].set(last.swapaxes(0, 1)), whole

    def advance(table: Array, group: tuple) -> tuple[Array, Array]:
        source, target, prepared = group
        state, output = delta_rule.advance(_at(table, source)[:, :, None], prepared)
        return table.at[target].set(state[:, :, 0]), output

    latest, whole = jax.lax.scan(with_earlier, states.latest, (source, target, count, x))
    shifted = [whole[:, i : i + M] for i in range(count_kept + 1)]
    inputs = DeltaTokens.convolved(shifted, taps, g * is_real, beta * is_real, K)
    every = jnp.ones((M, 1), bool)
    in_line = Paths(
        sees=jnp.tri(M, dtype=bool), starts_from=every, ends=every.T, ends_from=every[:1]
    )
    prepared = jax.vmap(delta_rule.Chunk.of, (0, None))(inputs, in_line)
    matrices, outputs = jax.lax.scan(advance, states.matrices, (source, target, prepared))
    return jax.lax.collapse(outputs, 0, 2)[groups.place], States(matrices, latest)
