"""Attention over a paged cache as a Pallas kernel for TPUs. Its grid lists the filled pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from crisp_jax.models.kernels.softmax import MASKED, Partial, capped

_SUBLANES, _LANES = 8, 128
_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def read_pages(
    q: Float[Array, "W Hkv Q K"],
    keys: Float[Array, "pages Hkv L K"],
    values: Float[Array, "pages Hkv L K"],
    table: Int[Array, "W most"],
    length: Int[Array, " W"],
    skipped: Int[Array, "W Q"] | None = None,
    *,
    interpret: bool,
    cap: float = 0.0,
) -> Partial:
    """Each of W owners' scaled queries against the first `length` tokens of its pages.

    A query does not see the first `skipped` of them.
    """
    from jax.experimental import pallas as pl  # Slow to import.
    from jax.experimental.pallas import tpu as pltpu

    (W, Hkv, Q, K), L = q.shape, keys.shape[2]
    rows = Q + -Q % _SUBLANES
    ends = jnp.cumsum(-(-length // L))
    item = jnp.arange(table.size)
    owner = jnp.minimum((item[:, None] >= ends).sum(1), W - 1)
    number = item - (ends + -length // L)[owner]
    page = table.at[owner, number].get(mode="clip")

    more = [] if skipped is None else [jnp.pad(skipped, ((0, 0), (0, rows - Q)))[..., None]]

    def kernel(_: Any, __: Any, number: Any, left: Any, q: Any, k: Any, v: Any, *rest: Any) -> None:
        """An owner's outputs stay in the core's memory while its pages go by."""
        *unseen, mixed, top, total = rest
        i = pl.program_id(0)

        @pl.when(number[i] == 0)
        def _start() -> None:
            mixed[...], total[...] = jnp.zeros(mixed.shape), jnp.zeros(total.shape)
            top[...] = jnp.full(top.shape, MASKED / 2, jnp.float32)

        places = jax.lax.broadcasted_iota(jnp.int32, (rows, L), 1)
        filled = places < left[i]
        if unseen:
            filled &= number[i] * L + places >= unseen[0][...]
        for h in range(Hkv):
            scores = jnp.where(filled, capped(_dot("qk,lk->ql", q[h], k[h]), cap), MASKED)
            new_top = jnp.maximum(top[h], scores.max(1, keepdims=True))
            weights, old = jnp.exp(scores - new_top[:, :1]), jnp.exp(top[h] - new_top)
            mixed[h] = old[:, :1] * mixed[h] + _dot("ql,lk->qk", weights.astype(v.dtype), v[h])
            total[h] = old * total[h] + weights.sum(1, keepdims=True)
            top[h] = new_top

    def of_owner(width: int) -> Any:
        return pl.BlockSpec((None, Hkv, rows, width), lambda i, owner, *_: (owner[i], 0, 0, 0))

    of_page = pl.BlockSpec((None, Hkv, L, K), lambda i, _, page, *__: (page[i], 0, 0, 0))
    of_query = pl.BlockSpec((None, rows, 1), lambda i, owner, *_: (owner[i], 0, 0))
    widths = K, _LANES, _LANES
    mixed, top, total = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((W, Hkv, rows, width), jnp.float32) for width in widths],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(jnp.maximum(ends[-1], 1),),
            in_specs=[of_owner(K), of_page, of_page, *[of_query] * len(more)],
            out_specs=[of_owner(width) for width in widths],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="read_pages",
        interpret=interpret,
    )(
        *(owner, page, number, length[owner] - number * L),
        *(jnp.pad(q, ((0, 0), (0, 0), (0, rows - Q), (0, 0))), keys, values, *more),
    )
    found = Partial(mixed[:, :, :Q], top[:, :, :Q, 0], total[:, :, :Q, 0])
    # The outputs of an owner with no page were never written.
    return jax.tree.map(
        lambda new, empty: jnp.where(length.reshape(-1, *[1] * (new.ndim - 1)) > 0, new, empty),
        found,
        Partial.empty(q.shape),
    )
