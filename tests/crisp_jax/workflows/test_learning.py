"""The planted world, end to end through the installed command."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
import tiny
from doc_examples import ROOT

from crisp_jax.data.planted import MODEL_SHAPE, _write_tokenizer
from crisp_jax.workdir.metrics import read_metrics

pytestmark = pytest.mark.slow


def crisp(command, workdir, *overrides, config="planted"):
    argv = [sys.executable, "-m", "crisp_jax", command, "--config", config, "--workdir", workdir]
    argv += [f"--config.{override}" for override in overrides]
    subprocess.run(argv, check=True, env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"})
    return json.loads((workdir / "results.json").read_text())


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("planted")
    return workdir, crisp("run", workdir)


def test_every_stage_learns(planted):
    workdir, results = planted
    assert results["rm.pair_accuracy"] >= 0.9
    assert 0.4 < results["rm.length_baseline"] < 0.6
    assert results["ngs.macro_f1"] >= 0.9
    assert results["policy.compliance_before"] < 0.35  # The warm start ignores the culture.
    assert results["policy.compliance_after"] - results["policy.compliance_before"] >= 0.3
    assert results["policy.in_graph_rewards"] == 1
    assert (workdir / "report.html").exists()
    assert list((workdir / "policy" / "tensorboard").iterdir())
    losses = [row["loss"] for row in read_metrics(workdir / "sft") if row["kind"] == "train"]
    assert results["sft.loss"] < losses[0] / 5


def test_ngs_gives_more_grounded_rationales(planted, tmp_path):
    workdir, results = planted
    for stage in ("rm", "ngs", "sft"):
        (tmp_path / stage).symlink_to(workdir / stage)
    without = crisp("grpo", tmp_path, "grpo.rewards.ngs=0")
    assert without["policy.grounding_before"] == results["policy.grounding_before"]
    assert results["policy.grounding_after"] > without["policy.grounding_after"] + 0.2


@pytest.mark.long
def test_the_first_run_learns_every_culture(tmp_path):
    results = crisp("run", tmp_path, "seed=4", config="first_run")
    by_culture = [value for key, value in results.items() if "compliance_after.culture." in key]
    assert results["policy.compliance_before"] < 0.4
    assert len(by_culture) == 3 and min(by_culture) >= 0.9


@pytest.mark.long
def test_a_tiny_qwen3_5_learns_too(tmp_path):
    import torch
    import transformers

    shape = MODEL_SHAPE | tiny.SHAPES["qwen3_5_text"] | {"model_type": "qwen3_5_text"}
    shape |= {"num_hidden_layers": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**shape, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    _write_tokenizer(tmp_path / "base")
    models = (f"{name}.model={tmp_path / 'base'}" for name in ("rm", "ngs", "policy"))
    flags = "grpo.optimizer=muon", "grpo.learning_rate=2e-3", "grpo.kl_weight=0.2", "seed=1"
    results = crisp("run", tmp_path / "run", *models, *flags)
    assert min(results["rm.pair_accuracy"], results["ngs.macro_f1"]) >= 0.9
    assert results["policy.compliance_before"] < 0.35
    by_culture = [value for key, value in results.items() if "compliance_after.culture." in key]
    assert results["policy.compliance_after"] - results["policy.compliance_before"] >= 0.5
    assert len(by_culture) == 4 and min(by_culture) >= 0.5  # Twice chance. They vary widely.


@pytest.mark.long
def test_carry_over_learns_too(planted, tmp_path):
    for stage in ("rm", "ngs", "sft"):
        (tmp_path / stage).symlink_to(planted[0] / stage)
    results = crisp("grpo", tmp_path, "grpo.max_staleness=1")
    assert results["policy.compliance_after"] - results["policy.compliance_before"] >= 0.3
    assert max(row.get("staleness", 0) for row in read_metrics(tmp_path / "policy")) > 0


@pytest.mark.long
def test_another_objective_with_dapos_parts_learns_too(planted, tmp_path):
    flags = "preset=dapo", "grpo.objective=cispo", "grpo.advantage=rloo", "grpo.minibatch_size=8"
    flags += "grpo.entropy_weight=0.001", "grpo.signal_threshold=0.1", "grpo.steps=60"
    for stage in ("rm", "ngs", "sft"):
        (tmp_path / stage).symlink_to(planted[0] / stage)
    results = crisp("grpo", tmp_path, *flags)
    assert results["policy.compliance_after"] - results["policy.compliance_before"] >= 0.25
    assert max(row.get("refills", 0) for row in read_metrics(tmp_path / "policy")) > 0


def test_shuffled_labels_teach_nothing(planted, tmp_path):
    rng, lines = random.Random(0), []
    for line in (planted[0] / "planted" / "data" / "scored.jsonl").read_text().splitlines():
        row = json.loads(line)
        scores = rng.sample([response["score"] for response in row["responses"]], 6)
        if row["split"] == "train":
            row["responses"] = [
                r | {"score": s} for r, s in zip(row["responses"], scores, strict=True)
            ]
        lines.append(json.dumps(row))
    (tmp_path / "scored.jsonl").write_text("\n".join(lines))
    results = crisp("train-rm", tmp_path / "w", f"data.path={tmp_path}")
    assert 0.38 < results["rm.pair_accuracy"] < 0.62


@pytest.mark.long
def test_dpo_learns_the_norms(planted, tmp_path):
    assert crisp("dpo", tmp_path, f"init_from={planted[0]}")["dpo.pair_accuracy"] >= 0.85


def run_example(name, planted, tmp_path, devices):
    """Returns the figures that it prints before and after training."""
    for folder in ("planted", "rm", "ngs", "sft"):
        (tmp_path / folder).symlink_to(planted[0] / folder)
    command = [sys.executable, ROOT / "examples" / name, tmp_path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    printed = subprocess.check_output(command, env=environment, text=True)
    return map(float, re.findall(r"(?:before|after): ([\d.]+)", printed))


@pytest.mark.parametrize("devices", [1, 8])
def test_the_example_of_a_grpo_loop_learns_the_norms(planted, tmp_path, devices):
    before, after = run_example("grpo_loop.py", planted, tmp_path, devices)
    assert before < 0.35 and after - before >= 0.3
    assert (tmp_path / "my_policy/model.safetensors").exists()
    assert len((ROOT / "examples/grpo_loop.py").read_text().splitlines()) <= 60


def test_the_example_of_a_custom_loss_learns_the_pairs(planted, tmp_path):
    before, after = run_example("custom_loss.py", planted, tmp_path, devices=1)
    assert after >= 0.85 and after - before >= 0.15


@pytest.fixture(scope="module")
def in_turns(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("turns")
    return workdir, crisp("run", workdir, config="planted_turns")


def test_episodes_teach_what_only_the_characters_reply_can_tell(in_turns):
    assert in_turns[1]["policy.compliance_before"] < 0.3
    assert in_turns[1]["policy.compliance_after"] >= 0.8


def test_training_on_the_first_turn_alone_does_not(in_turns, tmp_path):
    (tmp_path / "sft").symlink_to(in_turns[0] / "sft")
    crisp("grpo", tmp_path, "grpo.turns=1", config="planted_turns")
    flags = f"init_from={tmp_path}", "grpo.steps=1"  # Its "before" is that policy, in two turns.
    results = crisp("grpo", tmp_path / "again", *flags, config="planted_turns")
    assert results["policy.compliance_before"] == pytest.approx(0.25, abs=0.07)
