"""`Sampler.sample`, against transformers and against itself under other schedules."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling_kit import (
    BUDGET,
    END_IDS,
    PROMPTS,
    SCENE,
    G,
    R,
    arrays,
    assert_log_probs_are_torchs,
    assert_same,
    few_pages,
    new_sampler,
    roll_out,
    sampler_for,
)

from crisp_jax import Rollout, Sampler
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import split_trained, with_weights
from crisp_jax.models.heads import token_log_probs
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import load_model
from crisp_jax.sampling.cache import page_bytes
from crisp_jax.sampling.rollout import EncodedPrompt
from crisp_jax.sampling.sizes import Sizes, Workload

FEW_SLOTS = tiny.runtime(slots=4)


@pytest.fixture(scope="module")
def sampler(models, runtime):
    return sampler_for(models(), runtime, narrows=True)


@pytest.fixture(scope="module")
def narrow(models):
    return sampler_for(models(), FEW_SLOTS, narrows=True)


@pytest.fixture(scope="module")
def endless(models):
    """Its end ids are past the vocabulary. They are as many, so it shares `narrow`'s programs."""
    return sampler_for(models(), FEW_SLOTS, tuple(tiny.VOCAB + i for i in END_IDS))


@pytest.fixture(scope="module")
def usual(sampler):
    return roll_out(sampler)


def test_log_probs_are_those_of_one_sequence_at_a_time(models, usual):
    assert usual.lengths.max() > 8 * usual.lengths.min()
    assert_log_probs_are_torchs(usual, models())


@settings(max_examples=5)
@given(st.lists(st.sampled_from([0, 1, 64, 65, R]) | st.integers(0, R), min_size=17, max_size=17))
def test_log_probs_are_among_the_top_k_and_hold_at_any_lengths(models, endless, lengths):
    limits = np.reshape([2, *lengths], (3, G))
    found = roll_out(endless, top_k=3, limits=limits)
    np.testing.assert_array_equal(found.lengths, limits)
    assert_log_probs_are_torchs(found, models())


def test_a_tokens_random_numbers_come_from_the_seed_the_position_the_response_and_its_index(
    models, sampler
):
    """Stored runs go on, and stored answers are reused, only while this stays as it is."""
    found = arrays(roll_out(sampler, [2], seed=5, positions=[77], rationale_budget=0))
    model, group_key = tiny.torch_model(models()), jax.random.fold_in(jax.random.PRNGKey(5), 77)
    for g in range(G):
        ids = found.responses.ids[0, g, : min(3, found.responses.length[0, g])].tolist()
        logits = model(torch.tensor([PROMPTS[2].ids + ids])).logits[0, 8:].detach() / 1.7
        for i, token in enumerate(ids):
            key = jax.random.fold_in(jax.random.fold_in(group_key, g), i)
            (block_key, token_key), blocks = jax.random.split(key), logits[i].reshape(-1, 128)
            block = int(jax.random.categorical(block_key, blocks.logsumexp(1).numpy()))
            assert token == 128 * block + jax.random.categorical(token_key, blocks[block].numpy())


def test_a_response_does_not_depend_on_its_slot_or_its_neighbours(sampler, narrow, usual):
    assert_same(roll_out(sampler, [2, 0, 1]), usual.take([2, 0, 1]))
    assert_same(roll_out(narrow), usual)
    assert len({tuple(ids) for ids in arrays(usual).responses.ids[0]}) == G


def test_more_prompts_than_it_was_sized_for_wait_their_turn(sampler, usual):
    assert_same(roll_out(sampler, [0, 1, 2] * 3), Rollout.concatenate([usual] * 3))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((1, 2, 2), {"sampling_tensor": 2, "slots": 1}),
        pytest.param((1, 2, 2), {"sampling_tensor": 1}, marks=pytest.mark.slow),
        pytest.param((1, 2, 2), {"sampling_tensor": 4}, marks=pytest.mark.slow),
        pytest.param((2, 2, 2), {}, marks=pytest.mark.slow),
        pytest.param((1, 8, 1), {}, marks=pytest.mark.slow),
        pytest.param((1, 2, 2), {"attention": "splash"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mesh_changes_no_sample(models, sampler, usual, mesh, options):
    sharded = new_sampler(models(), tiny.runtime(*mesh, **options), narrows=True)
    assert_same(roll_out(sharded, begun=roll_out(sharded, max_tokens=3)), usual)
    shaped = {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "max_tokens": 12}
    assert_same(roll_out(sharded, **shaped), roll_out(sampler, **shaped))


def test_slots_are_refilled_and_then_narrow(narrow, usual):
    few = roll_out(narrow).metrics
    assert few["drawn_tokens"] == usual.metrics["drawn_tokens"] == usual.lengths.sum()
    assert few["idle_slot_share"] < 1 - 1 / 1.2
    decoded = usual.lengths.sum() / (1 - usual.metrics["idle_slot_share"])
    assert decoded < 0.7 * 4 * G * usual.lengths.max()


def test_each_prompt_is_computed_once(narrow):
    roll_out(narrow)
    assert narrow._batcher.counts.prefilled == sum(len(prompt.ids) - 1 for prompt in PROMPTS)


def test_responses_wait_and_are_rebuilt_when_the_cache_is_full(endless):
    roomy = roll_out(endless, top_k=3)
    with few_pages(endless, 10):
        tight = roll_out(endless, top_k=3)
    assert tight.metrics["rebuilt_tokens"] > 0 == roomy.metrics["rebuilt_tokens"]
    assert_same(tight, roomy)


@pytest.mark.parametrize("cut", [0, 1, BUDGET, BUDGET + 1, 12])
def test_begun_responses_go_on_as_if_they_had_never_stopped(sampler, usual, cut):
    rest = roll_out(sampler, begun=roll_out(sampler, limits=np.full((3, G), cut)))
    assert rest.metrics["rebuilt_tokens"] == cut * (usual.lengths > cut).sum()
    assert_same(rest, usual)


def test_unfinished_groups_are_returned_as_they_stand_and_go_on_beside_new_ones(narrow, usual):
    first = roll_out(narrow, [1, 0], until=np.any, pad_to=4)
    assert first.finished.tolist() == [True, False, True, True] and len(first.prompts) == 2
    assert first.lengths[1].any() and not first.lengths[2:].any()
    options = {"n": G, "temperature": 1.7, "rationale_budget": BUDGET, "positions": [0, 2]}
    rest = narrow.sample(PROMPTS[2:], begun=first.take([1]), **options)
    assert rest.finished.all()
    assert_same(Rollout.concatenate([rest, first.take([0])]), usual.take([0, 2, 1]))


def test_the_cache_follows_the_chips_memory_and_holds_one_response_at_least(models, runtime):
    arch, work = ModelFolder(models()).arch, Workload(64, 8, 100, 1000)
    ((kind, page),) = page_bytes(arch, 64, runtime).items()
    found = [Sizes.fitting(work, arch, pages * page, (64,), runtime) for pages in (0, 100, 10**6)]
    assert [(own.slots, own.pages[kind]) for own in found] == [(1, 20), (10, 100), (64, 1280)]


def test_only_a_very_small_model_is_compiled_at_fewer_widths(models, runtime):
    arch, work = ModelFolder(models()).arch, Workload(8, 8, 100, 100)
    small, large = (
        Sizes.fitting(work, own, 1e9, (64,), runtime)
        for own in (arch, dataclasses.replace(arch, width=150_000))
    )
    assert (small.widths, large.widths) == ((64, 16), (64, 32, 16, 4, 1))


def test_a_response_stops_at_its_first_end_token_of_any_kind(usual):
    (ids, length), _, sampled, ended = arrays(usual)
    is_end = np.isin(ids, END_IDS) & (np.arange(R) < length[..., None])
    np.testing.assert_array_equal(is_end.sum(-1), ended)
    np.testing.assert_array_equal(length, (is_end.argmax(-1) + 1) * ended)
    assert len(set(ids[is_end])) > 1
    assert not (sampled & (np.arange(R) >= length[..., None])).any()


def test_the_budget_writes_the_marker_and_those_tokens_carry_no_loss(usual):
    separator, found = usual.format.separator_ids, arrays(usual)
    written = slice(BUDGET, BUDGET + len(separator))
    long = usual.lengths > written.stop
    assert long.any()
    assert (found.responses.ids[long][:, written] == separator).all()
    assert not found.sampled[long][:, written].any()
    assert found.sampled[long][:, [BUDGET - 1, written.stop]].all()


def test_in_bf16_the_sampler_follows_an_update_of_adapters_that_is_below_a_weights_rounding(
    models, runtime
):
    """The update is Adam's first step towards the tokens that were drawn. Each is a first token."""
    model = load_model(models(), runtime=tiny.runtime(dtype="bfloat16"), lora_rank=4, lora_alpha=8)
    ids = np.random.default_rng(0).integers(0, 350, (2048, 2)).tolist()
    sampler, prompts = Sampler(model, max_tokens=1), [EncodedPrompt(SCENE, own) for own in ids]
    before = sampler.sample(prompts, temperature=0).completions

    drawn = zip(ids, before.responses.ids.tolist(), strict=True)
    pack, _ = tiny.one_pack([EncodedGroup(*group) for group in drawn], 3 * len(ids), runtime)
    params, frozen = split_trained(model.decoder)

    def exact(params):
        return token_log_probs(with_weights(frozen, params), pack, runtime)[0].sum() / len(ids)

    gradient, rate = jax.jit(jax.grad(exact))(params), 1e-4
    sampler.update_weights({name: w + rate * np.sign(gradient[name]) for name, w in params.items()})
    expected = rate * sum(np.abs(own).sum() for own in gradient.values())
    after = sampler.sample(prompts, temperature=0).completions
    assert float((after.log_probs - before.log_probs).mean()) == pytest.approx(expected, rel=0.3)


def test_the_repetition_penalty_is_that_of_transformers(models, endless):
    """The responses are longer than a burst, so the penalty has to last from one to the next."""
    found = roll_out(
        endless, [0], temperature=0, rationale_budget=0, repetition_penalty=1.3, max_tokens=80
    )
    model, prompt = tiny.torch_model(models()), torch.tensor([PROMPTS[0].ids])
    penalised, plain = (
        model.generate(
            prompt, do_sample=False, max_new_tokens=80, eos_token_id=999, repetition_penalty=penalty
        )[0, 70:].tolist()
        for penalty in (1.3, 1.0)
    )
    assert arrays(found).responses.ids[0, 0].tolist() == penalised != plain
