"""What the sampler's tests share: a tiny model whose responses are of very uneven lengths."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import tiny
from jax import monitoring

from crisp_jax import Example, Sampler
from crisp_jax.models.model import load_model
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.rollout import EncodedPrompt
from crisp_jax.sampling.sizes import NEGLIGIBLE_WORK

END_IDS = tuple(range(0, 384, 12))
BUDGET, G, R, TEMPERATURE = 4, 6, 150, 1.7
SCENE = Example("Hello.", "", "train")
PROMPTS = [
    EncodedPrompt(SCENE, np.random.default_rng(n).integers(0, 350, n).tolist()) for n in (70, 1, 9)
]
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 12, "tie_word_embeddings": False}
GEMMA |= {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
SIZES = {"max_prompts": 4, "group_size": G, "max_prompt_length": 70, "max_tokens": R}


def new_sampler(folder, runtime, end_ids=END_IDS, style="headings", narrows=False, **sizes):
    """With `narrows`, it compiles all the shapes that it would for a large model."""
    model = load_model(folder, runtime=runtime, trainable=False)
    format = Format(model.folder.chat, style)
    rules = format.token_rules(tiny.VOCAB, end_ids)
    with mock.patch("crisp_jax.sampling.sizes.NEGLIGIBLE_WORK", 0 if narrows else NEGLIGIBLE_WORK):
        return Sampler(model, format=format, rules=rules, **SIZES | sizes)


sampler_for = functools.cache(new_sampler)


def roll_out(sampler, order=(0, 1, 2), **options):
    usual = {"n": G, "temperature": TEMPERATURE, "rationale_budget": BUDGET, "positions": order}
    prompts = [] if "begun" in options else [PROMPTS[i] for i in order]
    return sampler.sample(prompts, **usual | options)


def arrays(rollout):
    return jax.tree.map(np.array, rollout.completions)


def assert_same(ours, expected):
    ours, expected = arrays(ours), arrays(expected)
    np.testing.assert_array_equal(ours.responses.ids, expected.responses.ids)
    np.testing.assert_array_equal(ours.responses.length, expected.responses.length)
    np.testing.assert_array_equal(ours.sampled, expected.sampled)
    np.testing.assert_array_equal(ours.ended, expected.ended)
    np.testing.assert_allclose(ours.log_probs, expected.log_probs, atol=1e-4)


def assert_log_probs_are_torchs(rollout, folder):
    model, found, params = tiny.torch_model(folder), arrays(rollout), rollout.params
    model.requires_grad_(False)
    assert found.sampled.any()
    for at in map(tuple, np.argwhere(rollout.lengths)):
        own = slice(rollout.lengths[at])
        ids, prompt = found.responses.ids[at][own].tolist(), list(rollout.prompts[at[0]].ids)
        expected = tiny.torch_log_probs(
            model, prompt, ids, params.temperature or 1, params.top_k, params.top_p
        )
        expected = expected.numpy() * found.sampled[at][own]
        np.testing.assert_allclose(found.log_probs[at][own], expected, atol=2e-4)


@contextlib.contextmanager
def few_pages(sampler, pages):
    """Shrinks the part of the cache that is used, without compiling anything."""
    runner = sampler._runner
    runner._ready_cache()
    sizes = runner.sizes
    fewer = {kind: pages + sizes.passing_pages(kind) for kind in sizes.pages if not kind.is_state}
    runner.sizes = sizes._replace(pages=sizes.pages | fewer)
    sampler._batcher.requeue()
    try:
        yield
    finally:
        runner.sizes = sizes
        sampler._batcher.reset()


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each program that is compiled, or read from a cache."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        monitoring.unregister_event_duration_listener(listen)
