"""Recurrent states, and pages that slide with a window, in the sampler."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from sampling_kit import (
    END_IDS,
    SCENE,
    assert_log_probs_are_torchs,
    assert_same,
    compilations,
    few_pages,
    new_sampler,
)

from crisp_jax import EncodedPrompt, PromptBatch, Sampler, SamplingParams, load_model
from crisp_jax.models.architecture import CacheKind
from crisp_jax.models.families import read_architecture
from crisp_jax.sampling.batching import Batcher
from crisp_jax.sampling.cache import page_bytes
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.sizes import Sizes, Workload
from crisp_jax.workflows.planning.shapes import SHAPES

# Longer than a chunk, than the pages that a window keeps, and than nothing at all.
PROMPTS = [
    EncodedPrompt(SCENE, np.random.default_rng(n).integers(0, 350, n).tolist())
    for n in (420, 1, 2, 65)
]
SIZES = {"max_prompt_length": 420, "max_tokens": 330, "group_size": 3}
LIMITS = np.array([[330, 5, 70], [1, 280, 64], [65, 130, 2], [9, 9, 200]])
OPTIONS = {"n": 3, "temperature": 1.3, "positions": range(4)}


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma4_text"])
def folder(request, models):
    return tiny.of_family(models, request.param)


@pytest.fixture(scope="module")
def sampler(folder):
    """It has fewer slots than responses, and none of those ends by itself."""
    return new_sampler(folder, tiny.runtime(slots=5), (), "plain", **SIZES)


@pytest.fixture(scope="module")
def usual(sampler):
    return sampler.sample(PROMPTS, limits=LIMITS, **OPTIONS)


def test_long_responses_have_torchs_log_probabilities_and_each_prompt_is_computed_once(
    folder, sampler, usual
):
    assert_log_probs_are_torchs(usual, folder)
    with compilations() as compiled:
        assert_same(sampler.sample(PROMPTS, limits=LIMITS, **OPTIONS), usual)
    assert sampler._batcher.counts.prefilled == sum(len(own.ids) - 1 for own in PROMPTS)
    assert not compiled


@pytest.mark.parametrize("cut", [1, 3, 270])
def test_carry_over_rebuilds_the_cache(sampler, usual, cut):
    begun = sampler.sample(PROMPTS, limits=np.minimum(LIMITS, cut), **OPTIONS)
    assert_same(sampler.sample([], begun=begun, limits=LIMITS, **OPTIONS), usual)


def test_a_response_that_loses_its_pages_is_rebuilt(sampler):
    roomy = sampler.sample(PROMPTS, **OPTIONS)
    with few_pages(sampler, 20):
        tight = sampler.sample(PROMPTS, **OPTIONS)
    assert tight.metrics["rebuilt_tokens"] > 0
    assert_same(tight, roomy)


@pytest.mark.slow
def test_an_episode_keeps_its_cache_while_others_have_its_slot(folder):
    sampler = new_sampler(folder, tiny.runtime(slots=2), END_IDS, "plain", multi_turn=True, **SIZES)
    params, rng = SamplingParams(n=3, max_tokens=330), np.random.default_rng(0)
    ids = [sampler.add(prompt, params, multi_turn=True) for prompt in PROMPTS]
    finished = []
    while len(finished) < len(ids):
        finished += sampler.step()
        for turn in sampler.new_turns():
            sampler.reply(turn.response, rng.integers(0, 350, rng.choice([1, 40, 210])).tolist())
    rollout = sampler.take(ids)
    assert (rollout.lengths > 250).any()
    assert_log_probs_are_torchs(rollout, folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text experts"])
def test_each_request_has_its_own_adapters_in_the_experts_too(models, family):
    model = load_model(tiny.of_family(models, family), runtime=tiny.runtime(1, 2, 2), lora_rank=2)
    rng, prompt = np.random.default_rng(0), PROMPTS[3]

    def drawn(x):
        return jax.device_put(0.03 * rng.standard_normal(x.shape, "f4"), x.sharding)

    adapters = [jax.tree.map(drawn, model.params) for _ in range(2)]
    rules = Format(model.folder.chat, "plain").token_rules(tiny.VOCAB, ())
    sampler = Sampler(model, rules=rules, adapters=2, max_tokens=9)
    sampler.update_weights(*adapters)
    batches = [PromptBatch([prompt], SamplingParams(max_tokens=9), adapter=i) for i in (0, 1)]
    for params, rollout in zip(adapters, sampler.sample_together(batches), strict=True):
        ids = np.array(rollout.completions.responses.ids)[0, 0].tolist()
        logits = np.array(model.with_params(params)(np.array([prompt.ids + ids])))[0, -10:-1]
        expected = np.array(jax.nn.log_softmax(logits))[range(9), ids]
        np.testing.assert_allclose(rollout.completions.log_probs[0, 0], expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_in_bf16_the_sampler_and_the_pack_stay_near_f32(folder, runtime, int8):
    narrow = load_model(folder, runtime=tiny.runtime(dtype="bfloat16"), trainable=False)
    rules, prompt = Format(narrow.folder.chat, "plain").token_rules(tiny.VOCAB, ()), PROMPTS[3]
    drawn = Sampler(narrow, rules=rules, int8=int8).sample([prompt], max_tokens=100).completions
    ids, packed = np.array(drawn.responses.ids)[0, 0].tolist(), narrow.in_int8() if int8 else narrow
    exact, rounded = (
        np.array(jax.nn.log_softmax(own(np.array([prompt.ids + ids]))))[0, range(-101, -1), ids]
        for own in (load_model(folder, runtime=runtime), packed)
    )
    for found in (rounded, np.array(drawn.log_probs)[0, 0]):
        assert np.median(abs(found - exact)) < 0.1 * exact.std()


def test_a_sliding_layer_holds_only_its_window_so_more_slots_fit(runtime):
    shape, work = SHAPES["google/gemma-4-31B-it"], Workload(64, 8, 512, 16384)

    def sizes(window):
        arch = read_architecture(shape | {"sliding_window": window})
        found = Sizes.fitting(work, arch, 1e11, (1024,), runtime)
        costs = page_bytes(arch, found.page, runtime)
        assert 0.9e11 < sum(costs[kind] * count for kind, count in found.pages.items()) < 1.01e11
        return found

    narrow, wide = sizes(1024), sizes(16384)
    assert narrow.pages_held(CacheKind(1024), 16384) * narrow.page == 1024 + 2 * narrow.page
    assert narrow.slots > 4 * wide.slots


class Tokens:
    """Stands in for the devices. A page holds the names of its tokens, and a state their count."""

    vocab_size = 8

    def __init__(self, sizes, decoding):
        self.sizes, self.decoding, self.batcher = sizes, decoding, Batcher(self)
        self.kept = {kind: {} for kind in sizes.pages}

    def free_cache(self):
        self.kept = {}

    def set_settings(self, settings):
        self.prompt_length = settings.opening_position

    def check_and_write(self, kind, own, shared, row, prompt_length, index):
        """One token must find all that it sees. Each prompt has its own length, as its name."""
        kept, L = self.kept[kind], self.sizes.page
        name = ("response", row) if prompt_length is not None else ("prompt", row)
        if kind.is_state:
            before = kept[own[0]] if index else kept[shared[0]] if prompt_length else None
            first = (("prompt", prompt_length), prompt_length) if prompt_length else None
            assert before == ((name, index) if index else first)
            kept[own[0]] = name, index + 1
            return lambda: None
        kept[own[index // L], index % L] = name, index

        def read():
            seen = kind.window or 10**6
            for i in range(max(index + 1 - seen, 0), index + 1):
                assert kept[own[i // L], i % L] == (name, i)
            for i in range(max((prompt_length or 0) + index + 1 - seen, 0), prompt_length or 0):
                assert kept[shared[i // L], i % L] == (("prompt", prompt_length), i)

        return read

    def prefill(self, chunk):
        chunk, reads = jax.tree.map(lambda x: x[0], chunk), []
        for kind, pages in chunk.pages.items():
            groups = pages.groups
            for group in np.flatnonzero(pages.own_length):
                for token in dict.fromkeys(groups.members[group].tolist()):
                    is_prompt = chunk.ids[token] > 0
                    whose = (chunk.ids[token], None)
                    whose = whose if is_prompt else (chunk.row[token], groups.prompt_length[group])
                    tables = pages.own_pages[group], groups.prompt_pages[group]
                    reads.append(self.check_and_write(kind, *tables, *whose, pages.offset[token]))
        for read in reads:  # A chunk writes all of its tokens before it reads any.
            read()

    def reorder_states(self, order):
        kind = CacheKind(is_state=True)
        self.kept[kind] = {i: self.kept[kind].get(old) for i, old in enumerate(order[0].tolist())}

    def decode(self, assigned, width, pages, *_):
        table, lengths = self.batcher.requests.table, assigned.length.copy()
        for slot, row in enumerate(self.batcher._replicas[0].live):
            start, P = lengths[0, slot], self.prompt_length[row]
            lengths[0, slot] = min(start + 64, table["limit"][row])
            for kind, own in jax.tree.map(lambda x: x[0], pages).items():
                tables = [slot], [slot]
                if own is not None:
                    group = own.groups.place[slot] // own.groups.members.shape[1]
                    tables = own.own_pages[slot], own.groups.prompt_pages[group]
                for index in range(start, lengths[0, slot]):
                    read = self.check_and_write(kind, *tables, row, P, index)
                    if index in (start, lengths[0, slot] - 1):
                        read()
        return lengths, np.zeros(lengths.shape, bool), None


@functools.cache
def hybrid(window):
    """Layers of all three kinds."""
    recurrent = read_architecture(SHAPES["Qwen/Qwen3.5-0.8B"]).cut_to(4)
    sliding = read_architecture(SHAPES["google/gemma-4-31B-it"] | {"sliding_window": window})
    return dataclasses.replace(recurrent, kinds=recurrent.kinds + sliding.kinds[:1])


@given(
    prompts=st.lists(st.integers(1, 400), min_size=1, max_size=5, unique=True),
    limits=st.lists(st.integers(1, 400), min_size=3, max_size=3),
    window=st.sampled_from([1, 63, 64, 65, 130]),
    spare=st.sampled_from([0, 1e8, 1e12]),
)
def test_no_page_or_state_is_reused_while_a_token_can_see_it(prompts, limits, window, spare):
    runtime = tiny.runtime(slots=4)
    sizes = Sizes.fitting(Workload(4, 3, 400, 400), hybrid(window), spare, (256, 64), runtime)
    batcher, params = Tokens(sizes, runtime).batcher, SamplingParams(n=3, max_tokens=400)
    for length in prompts:
        ids = [length - 1] * (length - 1) + [0]
        batcher.add(ids, params, np.zeros(2), multi_turn=False, adapter=0, limits=np.array(limits))
    while batcher.step(stop_early=False):
        pass
    assert not batcher.requests.unfinished()
    assert all(len(pool._free) == sizes.pages[pool.kind] for pool in batcher._replicas[0].pools)
