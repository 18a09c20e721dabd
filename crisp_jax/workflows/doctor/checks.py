"""Checks the whole mesh's arithmetic. Each check returns errors, by name."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from crisp_jax.data.packing import blank_groups
from crisp_jax.models.attention import packed_attention
from crisp_jax.models.decoder import Decoder, Weights, split_trained, with_weights
from crisp_jax.models.heads import token_log_probs
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.workflows.doctor.bench import Bench

TOLERANCE = 0.05  # bf16 keeps 8 bits. A wrong mask or page gives errors near 1.


@jax.jit
def relative_error(ours: Any, expected: Any) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(ours, expected)) / optax.tree.norm(expected)


def check_packed_attention(bench: Bench) -> dict[str, jax.Array]:
    """The kernel in bf16, against a softmax over all masked scores in f32."""
    arch, runtime, pack = bench.arch, bench.runtime, bench.packs(bench.groups(2))[0]

    def plain(pack: Pack, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        group, response = pack.group[:, None], pack.response[:, None]
        sees = jnp.tril((group == group.mT) & ((response == 0) | (response == response.mT)))
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(q, k, v, mask=sees[:, None])

    def kernel(pack: Pack, *qkv: jax.Array) -> jax.Array:
        rounded = (x.astype(runtime.dtype) for x in qkv)
        return packed_attention(pack, runtime)(*rounded).astype(float)

    @functools.partial(jax.jit, static_argnums=0)
    def both_ways(attend: Callable, pack: Pack) -> tuple[jax.Array, Any]:
        real = (pack.group >= 0)[..., None, None]
        kind = arch.attention_kinds[0]
        counts = arch.heads, arch.heads, kind.kv_heads, kind.kv_heads
        back, *qkv = (
            runtime.constrain(jax.random.normal(key, (*pack.ids.shape, n, kind.head_size)), "batch")
            for key, n in zip(jax.random.split(jax.random.PRNGKey(0), 4), counts, strict=True)
        )
        mixed, pull = jax.vjp(lambda *qkv: real * attend(pack, *qkv), *qkv)
        return mixed, pull(back)

    errors = map(relative_error, both_ways(kernel, pack), both_ways(plain, pack))
    return dict(zip(("packed attention", "its gradients"), errors, strict=True))


def check_precision(bench: Bench) -> dict[str, jax.Array]:
    """Two layers in bf16, against the same in true f32 with no kernel."""
    (params, model), pack = split_trained(bench.model(2)), bench.packs(bench.groups(1))[0]

    @functools.partial(jax.jit, static_argnums=2)
    def both_ways(params: Weights, pack: Pack, runtime: Runtime) -> tuple[jax.Array, Any]:
        def log_probs(params: Weights) -> jax.Array:
            return token_log_probs(with_weights(model, params), pack, runtime)[0]

        found, pull = jax.vjp(log_probs, params)
        return found, pull(jnp.ones_like(found))

    ours, gradients = both_ways(params, pack, bench.runtime)
    with jax.default_matmul_precision("highest"):
        exact = dataclasses.replace(bench.runtime, dtype="float32", attention="plain")
        expected, expected_gradients = both_ways(params, pack, exact)
    return {
        "bf16 log-probabilities": abs(ours - expected).sum() / pack.in_response.sum(),
        "their gradients": relative_error(gradients, expected_gradients),
    }


def check_decoding(bench: Bench) -> dict[str, jax.Array]:
    """The log-probabilities from the paged cache, against those from packed rows."""
    model, groups = bench.model(2), bench.groups(1)
    rollout = bench.sampler(model, groups)[1]()
    drawn, lengths = rollout.completions, rollout.lengths

    @jax.jit
    def gap(model: Decoder, pack: Pack, ids: jax.Array, drawn: jax.Array) -> jax.Array:
        packed, _ = token_log_probs(model, pack.filled(ids), bench.runtime)
        return abs(packed - pack.read(drawn)).sum()

    packs = bench.packs(blank_groups([group.prompt for group in groups], lengths))
    gaps = [gap(model, pack, drawn.responses.ids, drawn.log_probs) for pack in packs]
    return {"decoding's log-probabilities": sum(gaps) / lengths.sum()}


def check_collectives(bench: Bench) -> dict[str, jax.Array]:
    """A gather and a sum of what each device holds, against the same on the host."""
    runtime = bench.runtime
    rows = np.random.default_rng(0).standard_normal((runtime.batch_shards, 1024), np.float32)
    both = jax.jit(lambda x: (x, x.sum(0)), out_shardings=runtime.sharding())
    expected = runtime.replicate((rows, rows.sum(0)))
    return {"collectives": relative_error(both(runtime.place(rows, "batch")), expected)}


CHECKS = {
    "collectives": check_collectives,
    "packed attention": check_packed_attention,
    "bf16": check_precision,
    "decoding": check_decoding,
}
