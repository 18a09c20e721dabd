"""Each attention kernel, against a softmax over the whole masked matrix of scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from crisp_jax.models.architecture import FULL_ATTENTION, AttentionSpec
from crisp_jax.models.attention import packed_attention
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.kernels import grouped_gpu, paged, paged_gpu, paged_tpu
from crisp_jax.models.kernels.flash_gpu import block_ranges
from crisp_jax.models.kernels.splash import Mask, Row, _mask_function
from crisp_jax.models.kernels.tiled import window_counts

MASK_OF = jax.jit(Mask.of, static_argnums=(1, 2))


def plain_attention(pack, spec, q, k, v):
    group, response, place = pack.group[:, None], pack.response[:, None], jnp.arange(q.shape[1])
    own_or_prompt = (response == 0) | (response == response.mT)
    sees = (place <= place[:, None]) & (group == group.mT) & own_or_prompt
    if spec.window:
        sees &= pack.position[..., None] - pack.position[:, None] < spec.window
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("nqhk,nthk->nhqt", q, k) / q.shape[-1] ** 0.5
    scores = spec.cap * jnp.tanh(scores / spec.cap) if spec.cap else scores
    return jnp.einsum("nhqt,nthk->nqhk", jax.nn.softmax(scores, where=sees[:, None]), v)


@functools.partial(jax.jit, static_argnums=(0, 1))
def outputs_and_gradients(runtime, spec, pack, weights, *qkv):
    def loss(*qkv):
        plain = functools.partial(plain_attention, pack, spec)
        mixed = (packed_attention(pack, runtime, spec) if runtime else plain)(*qkv)
        mixed *= weights * (pack.group >= 0)[..., None, None]
        return mixed.sum(), mixed

    grads, mixed = jax.grad(loss, (0, 1, 2), has_aux=True)(*qkv)
    return dict(zip("oqkv", (mixed, *grads), strict=True))


@pytest.mark.parametrize(
    ("attention", "mesh", "heads", "kv_heads", "spec"),
    [
        ("plain", (1, 1, 1), 4, 2, FULL_ATTENTION),
        ("fused", (1, 1, 2), 4, 2, FULL_ATTENTION),
        ("fused", (1, 1, 1), 3, 1, AttentionSpec(window=70, cap=1.5)),
        ("splash", (1, 2, 4), 4, 2, FULL_ATTENTION),  # Fewer key heads than the tensor axis.
        ("plain", (1, 1, 1), 4, 2, AttentionSpec(window=70, cap=1.5)),
        ("splash", (1, 1, 1), 2, 1, AttentionSpec(window=70, cap=1.5)),
        pytest.param("splash", (1, 1, 2), 3, 1, FULL_ATTENTION, marks=pytest.mark.slow),  # Uneven.
    ],
)
@settings(max_examples=8)
@given(seed=st.integers(0, 999), shape=st.sampled_from([(1, 1, 1), (3, 9, 4), (150, 2, 130)]))
def test_a_packed_kernel_matches_plain_attention(
    attention, mesh, heads, kv_heads, spec, seed, shape
):
    runtime, T = tiny.runtime(*mesh, attention=attention), 420
    count = runtime.batch_shards * (T // (shape[0] + shape[1] * shape[2]))
    pack, _ = tiny.one_pack(tiny.random_groups(count, seed, shape), T, runtime)
    rng, counts = np.random.default_rng(seed), (heads, heads, kv_heads, kv_heads)
    inputs = [rng.standard_normal((len(pack.ids), T, n, 16), np.float32) for n in counts]
    ours, expected = (outputs_and_gradients(how, spec, pack, *inputs) for how in (runtime, None))
    tiny.assert_close(ours, expected)


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(2, 2, 2), (9, 3, 3), (3, 3, 14), (20, 2, 20)]),
    window=st.sampled_from([1, 5, 8]),
    slides=st.booleans(),
)
@settings(max_examples=100)
def test_the_splash_mask_shows_each_key_in_the_window_once(runtime, seed, shape, window, slides):
    T, block = 64, 4
    groups = tiny.random_groups(T // (shape[0] + shape[1] * shape[2]), seed, shape)
    pack = jax.tree.map(jnp.asarray, tiny.one_pack(groups, T, runtime).pack)
    spans = pack.spans.latest(window) if slides else pack.spans
    row = jax.tree.map(lambda x: x[0], Row(spans, pack.group, pack.in_response))
    mask = MASK_OF(row, block, window, slides)
    sees = np.array(_mask_function(T, window)(mask.code[:, None], np.arange(2 * T)))
    sees &= np.equal.outer(*mask.segments)
    np.testing.assert_array_equal(
        sees.reshape(-1, block, 2 * T // block, block).any((1, 3)), mask.needed
    )

    group, response, position = (np.array(x[0]) for x in pack[1:])
    expected = np.tri(T, dtype=bool) & np.equal.outer(group, group)
    expected &= (response == 0) | np.equal.outer(response, response)
    expected &= np.subtract.outer(position, position) < (window if slides else T)
    times = sees @ np.eye(T)[np.concatenate([mask.first_list, np.arange(T)])]
    np.testing.assert_array_equal(times[group >= 0], expected[group >= 0])


def test_kernels_skip_the_blocks_of_other_responses_other_groups_and_padding(runtime):
    pack, _ = tiny.one_pack([EncodedGroup([0] * 128, [[0] * 128] * 3)] * 2, 1280, runtime)
    spans = jax.tree.map(lambda x: x[0], pack.spans)
    # A prompt or padding sees its own block, and a response its own and the prompt's.
    expected = [1, 2, 2, 2, 1, 2, 2, 2, 1, 1]
    row = Row(spans, pack.group[0], pack.in_response[0])
    assert Mask.of(row, 128).needed.sum(1).tolist() == expected
    blocks = jax.tree.map(lambda x: x.reshape(-1, 128), (jnp.arange(1280), spans))
    assert sum(jax.vmap(window_counts, (0, 0, None))(*blocks, 128)).tolist() == expected
    ranges = block_ranges(spans, 128)
    own = np.arange(10) + 1 - ranges.own_start
    assert (ranges.prompt_end - ranges.prompt_start + own).tolist() == expected
    assert (ranges.queries_end - np.arange(10)).tolist() == [4, 1, 1, 1, 4, 1, 1, 1, 1, 1]


READERS = {
    "xla": jax.jit(functools.partial(paged.read_pages, together=2), static_argnames="cap"),
    "gpu": jax.jit(functools.partial(paged_gpu.read_pages, interpret=True), static_argnames="cap"),
    "tpu": jax.jit(functools.partial(paged_tpu.read_pages, interpret=True), static_argnames="cap"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("windowed", [False, True])
@given(
    lengths=st.lists(st.sampled_from([0, 1, 16, 48]) | st.integers(0, 48), min_size=5, max_size=5)
)
def test_a_paged_kernel_matches_plain_attention_and_reads_only_filled_pages(
    reader, windowed, lengths
):
    rng, length = np.random.default_rng(lengths), np.array(lengths, np.int32)
    q, (keys, values) = (
        rng.standard_normal((5, 2, 3, 8), "f4"),
        rng.standard_normal((2, 16, 2, 16, 8), "f4"),
    )
    table = 1 + rng.permutation(15).reshape(5, 3).astype(np.int32)
    values[table[np.arange(3) * 16 >= length[:, None]]] = np.nan
    skipped = rng.integers(-20, 50, (5, 3), np.int32) if windowed else None
    visible = rng.integers(0, 60, (5, 3), np.int32) if windowed else None
    found = READERS[reader](q, keys, values, table, length, skipped, visible, cap=2.0 * windowed)
    for owner, n in enumerate(lengths):
        k, v = (np.concatenate(x[table[owner]], axis=1)[:, :n] for x in (keys, values))
        scores = q[owner] @ k.swapaxes(1, 2)
        weights = np.exp(2 * np.tanh(scores / 2) if windowed else scores)
        weights *= np.arange(n) >= skipped[owner, :, None] if windowed else 1
        weights *= np.arange(n) < visible[owner, :, None] if windowed else 1
        total = found.total[owner] * np.exp(found.top[owner])
        np.testing.assert_allclose(total, weights.sum(-1), rtol=1e-4)
        expected = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        np.testing.assert_allclose(found.mean[owner], expected, atol=1e-5)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_the_tpus_paged_kernel_has_no_race_and_reads_nothing_undefined(head_size):
    """Sequences take no step, part of one, and several."""
    rng, length = np.random.default_rng(0), np.array([0, 5, 16 * 9 + 3, 16 * 10], np.int32)
    q = rng.standard_normal((4, 2, 3, head_size), "f4") / head_size**0.5
    keys, values = rng.standard_normal((2, 40, 2, 16, head_size), "f4")
    inputs = q, keys, values, rng.permutation(40).reshape(4, 10).astype(np.int32), length
    checks = pltpu.InterpretParams(
        detect_races=True, uninitialized_memory="nan", out_of_bounds_reads="raise"
    )
    found = jax.jit(functools.partial(paged_tpu.read_pages, interpret=checks))(*inputs)
    np.testing.assert_allclose(found.mean, READERS["xla"](*inputs).mean, atol=1e-5)
    assert not interpret_pallas_call.races.races_found


@functools.partial(jax.jit, static_argnums=0)
def grouped_both_ways(kernel, x, weights, sizes, back):
    expert = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1)
    is_used = (expert < len(sizes))[:, None]

    def product(x, weights):
        x = jnp.where(is_used, x, 0)
        if kernel:
            return jnp.where(is_used, grouped_gpu.grouped_product(x, weights, sizes, True), 0)
        return jnp.einsum("ni,noi->no", x, weights[expert])

    result, pull = jax.vjp(product, x, weights)
    return result, *pull(back)


@given(st.lists(st.sampled_from([0, 1, 64]) | st.integers(0, 70), min_size=3, max_size=3))
def test_the_grouped_kernel_gives_each_row_its_own_experts_product(sizes):
    rng = np.random.default_rng(sizes)
    x, weights, back = (rng.standard_normal(s, "f4") for s in ((210, 48), (3, 128, 48), (210, 128)))
    both = (grouped_both_ways(how, x, weights, np.int32(sizes), back) for how in (True, False))
    for ours, expected in zip(*both, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
