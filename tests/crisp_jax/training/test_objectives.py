"""Each packed loss and its gradients, against torch running one plain sequence at a time."""

import functools

import numpy as np
import objectives
import pytest
import sklearn.metrics
import tiny
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from objectives import EDGES, LABELS, LENGTHS, TEMPERATURE, Data

from crisp_jax.objectives.grpo import LossOptions, Targets, grpo_loss, token_shares
from crisp_jax.statistics.measures import macro_f1

ONE = (1, 1, 1)
MESHES = [ONE, (8, 1, 1), (1, 8, 1), (1, 4, 2), (2, 2, 2), (1, 2, 4)]  # The model has 2 key heads.
ANCHOR = {"seed": 1}
torch_model = functools.cache(tiny.torch_model)


def head(model, data, b, g):
    return model(torch.tensor([data.groups[b].prompt + data.groups[b].responses[g]])).logits[0]


def log_probs(model, data, b, g, temperature=1.0):
    prompt, responses, _ = data.groups[b]
    return tiny.torch_log_probs(model, prompt, responses[g], temperature)


def pairs(data):
    return [tuple(at) for at in np.argwhere(data.pairs) for _ in range(data.pairs[*at])]


def rm_reference(model, data):
    scores, losses = {row: head(model, data, *row) for row in data.rows}, []
    for b, i, j in pairs(data):
        better, worse, margin = scores[b, i], scores[b, j], 0.1 * data.gap[b, i, j]
        losses.append(-F.logsigmoid(better - worse - margin) + 0.01 * (better + worse) ** 2)
    return torch.stack(losses).mean()


def ngs_reference(model, data):
    labels = torch.tensor([data.grounded[row] for row in data.rows])
    return F.cross_entropy(torch.stack([head(model, data, *row) for row in data.rows]), labels)


def sft_reference(model, data):
    return -torch.cat([log_probs(model, data, *row) for row in data.rows]).mean()


def dpo_reference(model, data):
    ratio = {row: log_probs(model, data, *row).sum() - data.reference[row] for row in data.rows}
    gaps = [ratio[b, i] - ratio[b, j] for b, i, j in pairs(data)]
    return -F.logsigmoid(0.1 * torch.stack(gaps)).mean()


def grpo_terms(data, row, new, old, reference, cap):
    """The loss of each token that the policy chose in one response."""
    keep, sampler = (torch.tensor(x[row][: len(new)]) for x in (data.sampled, data.sampler))
    ratio, advantage = (new - old).exp(), float(data.advantages[row])
    losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
    if cap:
        losses = losses * (old - sampler).exp().clamp(max=cap)
    if reference is not None:
        losses = losses + 0.1 * ((reference - new).exp() - (reference - new) - 1)
    return losses[keep]


def normalised(terms, how):
    terms = [own for own in terms if len(own)]
    if how == "sequence":
        return torch.stack([own.mean() for own in terms]).mean()
    tokens = torch.cat(terms)
    return tokens.mean() if how == "token" else tokens.sum() / (len(terms) * objectives.R)


def grpo_reference(model, data, anchor=None, how="token"):
    """It computes every response, with or without an advantage."""
    terms = []
    for row in data.rows:
        new = log_probs(model, data, *row, TEMPERATURE)
        fixed = log_probs(torch_model(anchor), data, *row, TEMPERATURE).detach() if anchor else None
        terms.append(grpo_terms(data, row, new, new.detach(), fixed, 1.2))
    return normalised(terms, how)


def check(name, folder, runtime, lengths, **options):
    data, model = Data(lengths), torch_model(folder, LABELS[name])
    loss, grads, metrics = objectives.loss_and_gradients(name, folder, runtime, data, **options)
    model.zero_grad()
    expected = globals()[f"{name}_reference"](model, data, **options)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=2e-4, abs=1e-6)
    tiny.assert_same_gradients(grads, model, 2e-4)
    return metrics


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(
            name,
            mesh,
            marks=() if mesh == ONE or (name, mesh) == ("grpo", (1, 2, 4)) else pytest.mark.slow,
        )
        for name in LABELS
        for mesh in MESHES
    ],
    ids=str,
)
@settings(max_examples=4)
@given(lengths=LENGTHS)
@example(lengths=EDGES)
def test_loss_and_gradients_equal_the_unpacked_ones(models, name, mesh, lengths):
    options = {"anchor": models(**ANCHOR)} if name == "grpo" else {}
    check(name, models(labels=LABELS[name]), tiny.runtime(*mesh), lengths, **options)


@pytest.mark.parametrize("how", ["token", "sequence", "constant"])
def test_a_group_with_no_signal_is_not_computed_and_still_counts(models, runtime, how):
    skipping = check("grpo", models(), runtime, EDGES, how=how)
    without = tuple((n, *[0] * 4) if b == 2 else (n, *own) for b, (n, *own) in enumerate(EDGES))
    assert skipping["flops"] == check("grpo", models(), runtime, without, how=how)["flops"]


@pytest.mark.parametrize(("name", "remat"), [("rm", "cheap"), ("sft", "full")])
def test_rematerialised_gradients_are_the_same(models, name, remat):
    check(name, models(labels=LABELS[name]), tiny.runtime(remat=remat), EDGES)


@pytest.mark.parametrize("how", ["token", "sequence", "constant"])
@pytest.mark.parametrize("cap", [0.0, 1.2])
def test_each_grpo_option_matches_torch(how, cap):
    data = Data(EDGES)
    logs = np.random.default_rng(2).normal(-6.5, 0.5, (3, *data.sampled.shape)).astype("float32")
    terms = [grpo_terms(data, row, *torch.tensor(logs[:, *row]), cap) for row in data.rows]
    each = data.advantages[..., None], token_shares(data.sampled, how)[..., None]
    options = LossOptions(clip_high=0.28, importance_cap=cap)
    means = grpo_loss(logs[0], Targets(*each, data.sampled, data.sampler, *logs[1:]), 0.1, options)
    assert means["loss"].value == pytest.approx(float(normalised(terms, how)), rel=1e-4)
    assert 0.1 < means["clip_share"].value < 0.9


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=20))
def test_macro_f1_matches_scikit_learn(rows):
    labels, predictions = np.array(rows).T
    expected = sklearn.metrics.f1_score(labels, predictions, average="macro")
    assert macro_f1(labels, predictions) == pytest.approx(expected)
