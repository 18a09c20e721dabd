"""`suppress_tokens` in a generation config, as Gemma 4 12B is published with."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
import tiny
import torch

from crisp_jax import Mean, Sampler, Trainer, export_model, load_model
from crisp_jax.models.io.folder import ModelFolder

BANNED = tiny.tokenizer().convert_tokens_to_ids(["<|endoftext|>", "<|im_start|>"])


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    """Left to itself, this model would draw little else than the banned tokens."""
    path = shutil.copytree(
        models("gemma2", **tiny.SHAPES["gemma2"]), tmp_path_factory.mktemp("m") / "m"
    )
    model = tiny.torch_model(path)
    with torch.no_grad():
        model.lm_head.weight *= 0.1
        model.lm_head.weight[BANNED] = torch.tensor([[9.0], [-9.0]]) * torch.ones(32)
    model.generation_config.suppress_tokens = BANNED
    model.config.final_logit_softcapping = 9.0
    model.save_pretrained(path)
    return path


def test_greedy_text_is_transformers(folder, runtime):
    ours, theirs = tiny.greedy_texts(folder, runtime, "What now?", 12)
    assert ours == theirs != ""


def surprise(model, batch):
    return Mean.of(-batch.log_probs(model), batch.mask)


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
def test_the_sampler_and_the_trainer_have_torchs_distribution_without_them(folder, mesh):
    model = load_model(folder, runtime=tiny.runtime(*mesh))
    rollout = Sampler(model).sample(["What now?"], n=4, max_tokens=10)
    theirs, found = tiny.torch_model(folder), jax.device_get(rollout.completions)
    prompt, losses = list(rollout.prompts[0].ids), []
    for g, length in enumerate(rollout.lengths[0]):
        ids = found.responses.ids[0, g, :length].tolist()
        logits = theirs(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        assert logits.softmax(-1)[:, BANNED].sum(-1).mean() > 0.5
        kept = logits.index_fill(-1, torch.tensor(BANNED), -torch.inf).log_softmax(-1)
        losses.append(-kept[range(length), ids])
        np.testing.assert_allclose(found.log_probs[0, g, :length], -losses[-1].detach(), atol=1e-4)

    (expected := torch.cat(losses).mean()).backward()
    trainer, before = Trainer(model, optax.sgd(1.0)), jax.device_get(model.params)
    assert trainer.step(surprise, rollout)["loss"] == pytest.approx(expected.item(), abs=1e-4)
    grads = jax.tree.map(np.subtract, before, jax.device_get(trainer.model.params))
    tiny.assert_same_gradients(grads, theirs, 2e-3)


def test_an_export_keeps_them(folder, tmp_path):
    export_model(folder, tmp_path)
    assert (
        json.loads((tmp_path / "generation_config.json").read_text())["suppress_tokens"] == BANNED
    )
    assert ModelFolder(tmp_path).suppressed_ids == tuple(BANNED)
