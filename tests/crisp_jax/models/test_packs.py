import jax
import jax.extend
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from crisp_jax.data.inference import map_groups
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Tuning, split_trained, with_weights
from crisp_jax.models.heads import token_log_probs
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.rewards.scorer import score_groups


@pytest.fixture(scope="module")
def scorer(models, runtime):
    return ModelFolder(models(labels=1)).load(runtime), tiny.torch_model(models(labels=1), 1)


@given(seed=st.integers(0, 10**6), count=st.integers(1, 9))
def test_a_score_ignores_its_row_and_its_neighbours(scorer, runtime, seed, count):
    groups = tiny.random_groups(count, seed, shape=(40, 3, 30))
    with torch.no_grad():
        for group, row in zip(groups, score_groups(scorer[0], groups, runtime), strict=True):
            alone = [scorer[1](torch.tensor([group.prompt + r])).logits.item() for r in group[1]]
            np.testing.assert_allclose(row, alone, atol=1e-4)


def test_one_best_of_16_group_is_padded_by_under_a_tenth(scorer, runtime):
    sizes = []

    def ids(model, pack, runtime):
        sizes.append(pack.ids.size)
        return pack.ids

    groups = [EncodedGroup([1] * 300, [[i] * 100 for i in range(16)])] * runtime.batch_shards
    for row in map_groups(ids, scorer[0], groups, runtime):
        assert row.tolist() == list(range(16))
    assert sum(sizes) < 1.1 * 1900 * len(groups)


@pytest.mark.parametrize("chunk", [8, 128])  # The second has whole chunks and then quarters.
def test_chunked_log_probs_entropy_and_gradients_match_torch(models, chunk):
    runtime, groups = tiny.runtime(logit_chunk=chunk), tiny.random_groups(2, shape=(7, 3, 60))
    pack, placed = tiny.one_pack(groups, 300, runtime)
    assert 160 < pack.in_response.sum() < 256
    params, model = split_trained(ModelFolder(models()).load(runtime, tuning=Tuning()))

    def total(params, pack):
        found = token_log_probs(with_weights(model, params), pack, runtime, temperature=0.7)
        return found[0].sum(), found

    grads, (ours, entropy) = jax.jit(jax.grad(total, has_aux=True))(params, pack)
    theirs = tiny.torch_model(models())
    for b, _, _, ends in placed:
        prompt, responses, _ = groups[b]
        logits = theirs(torch.tensor([prompt])).logits[0, -1].detach()
        for g, end in ends.items():
            own = slice(end + 1 - len(responses[g]), end + 1)
            expected = tiny.torch_log_probs(theirs, prompt, responses[g], 0.7)
            expected.sum().backward()
            np.testing.assert_allclose(ours[0, own], expected.detach(), atol=1e-4)
            first = torch.distributions.Categorical(logits=logits / 0.7)
            np.testing.assert_allclose(entropy[0, own.start], first.entropy(), atol=1e-4)
    assert not ours[~pack.in_response].any()
    tiny.assert_same_gradients(grads, theirs)


def test_no_array_holds_the_logits_of_a_row_or_its_scores(models):
    runtime, T = tiny.runtime(logit_chunk=16), 200
    params, model = split_trained(ModelFolder(models()).load(runtime, tuning=Tuning()))
    pack, _ = tiny.one_pack(tiny.random_groups(2, shape=(7, 4, 20)), T, runtime)

    def loss(params):
        return token_log_probs(with_weights(model, params), pack, runtime)[0].sum()

    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (variable.aval.shape for variable in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from shapes(inner)

    found = set(shapes(jax.make_jaxpr(jax.grad(loss))(params).jaxpr))
    with_vocabulary = {shape[1] for shape in found if len(shape) == 3 and shape[2] == tiny.VOCAB}
    assert with_vocabulary - {1} == {16, model.arch.width}  # A chunk, and the table's gradient.
    assert max(sum(T <= size < tiny.VOCAB for size in shape) for shape in found) == 1
