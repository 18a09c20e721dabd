"""Looks tokens up in a table that is sharded over both of its axes.

Left to the partitioner, this gathers the table in f32, all-reduces its whole gradient in f32, and
exchanges the rows three times.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from crisp_jax.parallel.runtime import Runtime


def look_up(
    table: Float[Array, "V D"], tokens: Int[Array, "B T"], runtime: Runtime
) -> Float[Array, "B T D"]:
    """Returns the tokens' rows, in the type of activations."""
    by_vocab, by_width = map(runtime.splits, table.shape, ("vocab", "embed"))
    if not (by_vocab or by_width):
        return table[tokens].astype(runtime.dtype)

    def on_device(table: Array, tokens: Array) -> Array:
        if by_width:
            table = jax.lax.all_gather(table, "fsdp", axis=1, tiled=True)
        return _own_rows(table, tokens, bool(by_vocab), runtime)[None]

    return _summed(on_device, table.astype(runtime.dtype) if by_width else table, tokens, runtime)


def look_up_in_place(
    table: Float[Array, "V D"], tokens: Int[Array, "B T"], runtime: Runtime
) -> Float[Array, "B T D"]:
    """Returns what `look_up` does, for a table too large to gather. Tokens and rows travel."""
    if not runtime.splits(table.shape[1], "embed"):
        return look_up(table, tokens, runtime)
    by_vocab = bool(runtime.splits(len(table), "vocab"))

    def on_device(table: Array, tokens: Array) -> Array:
        rows = _own_rows(table, jax.lax.all_gather(tokens, "fsdp", tiled=True), by_vocab, runtime)
        return jax.lax.all_to_all(rows, "fsdp", split_axis=0, concat_axis=2, tiled=True)[None]

    return _summed(on_device, table, tokens, runtime)


def _own_rows(table: Array, tokens: Array, by_vocab: bool, runtime: Runtime) -> Array:
    """Returns the rows that this tensor shard has, and zeros for the others."""
    ids = tokens - len(table) * jax.lax.axis_index("tensor") if by_vocab else tokens
    is_own = (ids >= 0) & (ids < len(table))
    rows = _rows(table, jnp.where(is_own, ids, 0)).astype(runtime.dtype)
    return jnp.where(is_own[..., None], rows, 0)


def _summed(on_device: Callable, table: Array, tokens: Array, runtime: Runtime) -> Array:
    """Returns the sum over the tensor shards of what each finds."""
    inputs = runtime.spec(table, "vocab", "embed"), runtime.spec(tokens, "batch")
    shares = runtime.sharding((len(table), len(tokens)), ("vocab", "batch")).spec
    return jax.lax.reduce_sum(runtime.on_each_device(on_device, inputs, shares)(table, tokens), [0])


@jax.custom_vjp
def _rows(table: Array, ids: Array) -> Array:
    return table[ids]


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, None]:
    """A common token's gradient has many terms, and so they are added in f32."""
    table, ids = saved
    total = jnp.zeros(table.shape, jnp.float32).at[ids].add(grad.astype(jnp.float32))
    return total.astype(table.dtype), None


_rows.defvjp(lambda table, ids: (table[ids], (table, ids)), _backward)
