"""Each example in docs/architecture.md is one file and one line, and works with no other change."""

import json
import re
import sys
import types

import doc_examples as docs
import jax
import numpy as np
import pytest
import tiny
import torch
from small_runs import small_config

import crisp_jax
from crisp_jax.cli.main import main
from crisp_jax.config.stage import Stage, Trains
from crisp_jax.models import families
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Tuning, split_trained, with_weights
from crisp_jax.models.heads import response_log_probs
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.workflows import stages


@pytest.fixture
def add(monkeypatch, runtime):
    """Makes the example's file importable, and gives the value of its one line."""
    monkeypatch.setattr("crisp_jax.workflows.runs.make_runtime", lambda shared: runtime)

    def add(path):
        blocks = docs.blocks(docs.ROOT / "docs" / "architecture.md")
        (text,) = (text for _, text in blocks if text.startswith(f"# {path}\n"))
        module = types.ModuleType(path.removesuffix(".py").replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(text, vars(module))
        line = re.sub(r"^#", "", text.partition("\n# In ")[2].partition(":")[2], flags=re.MULTILINE)
        return eval(f"({line})", {"Stage": Stage, "Trains": Trains})

    return add


def test_a_new_stage_has_a_command_and_checked_keys(add, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(stages, "STAGES", (add("crisp_jax/training/census.py"), *stages.STAGES))
    argv = ["census", "--config", "planted", "--workdir", str(tmp_path)]
    assert main([*argv, "--config.planted.scenarios=10", "--config.census.split=train"]) == 0
    assert json.loads((tmp_path / "results.json").read_text())["census.prompts"] == 96
    assert main([*argv, "--config.census.split=all"]) == 2
    assert "census.split can't be 'all'" in capsys.readouterr().err


def test_a_new_objective_is_planned_trained_resumed_and_reported(
    add, monkeypatch, models, tmp_path
):
    table = list(stages.STAGES)
    table.insert(4, add("crisp_jax/training/ipo.py"))
    monkeypatch.setattr(stages, "STAGES", table)
    config = small_config(models, "stages=('ipo',)", "dpo.beta=0.25")
    assert [step.name for step in crisp_jax.plan_run(config, "v5e-4", estimate=True).steps] == [
        "ipo"
    ]
    assert "ipo.pair_accuracy" in crisp_jax.run_pipeline(config, tmp_path)
    assert crisp_jax.read_metrics(tmp_path / "ipo")[0]["loss"] == pytest.approx(2**2, abs=1e-3)
    assert "IPO: loss" in crisp_jax.write_report(tmp_path).read_text()
    config.dpo.beta = 0.5
    with pytest.raises(crisp_jax.InputError, match="dpo.beta: 0.25 -> 0.5"):
        crisp_jax.run_pipeline(config, tmp_path)


@pytest.mark.parametrize("train_layers", [0, 4])
def test_a_new_family_with_two_kinds_of_layer_matches_transformers(
    add, monkeypatch, models, runtime, train_layers
):
    """Five layers in a pattern of three leave a part of a turn over, in either stack."""
    name = add("crisp_jax/models/families/smollm3.py")
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, name))
    path = models(name, num_hidden_layers=5, no_rope_layer_interval=3, pad_token_id=None)
    assert ModelFolder(path).arch.period == 3

    prompt, response = np.split(np.random.default_rng(0).integers(0, 350, 20), [12])
    pack, _ = tiny.one_pack([EncodedGroup(prompt.tolist(), [response.tolist()])], 24, runtime)
    params, model = split_trained(ModelFolder(path).load(runtime, tuning=Tuning(train_layers)))
    value, grads = jax.value_and_grad(
        lambda params: response_log_probs(with_weights(model, params), pack, runtime)[0, 19]
    )(params)
    theirs, ids = tiny.torch_model(path), torch.tensor([[*prompt, *response]])
    expected = theirs(ids).logits[0, 11:-1].log_softmax(-1)[range(8), response].sum()
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-4)
    trained = theirs.model.layers[-train_layers:]
    np.testing.assert_allclose(
        grads[f"stacks.{len(model.depths) - 1}.self_attn.q_proj.weight"],
        [layer.self_attn.q_proj.weight.grad for layer in trained],
        atol=1e-4,
    )
    if not train_layers:
        ours, wanted = tiny.greedy_texts(path, runtime, "What now?", 12)
        assert ours == wanted != ""
