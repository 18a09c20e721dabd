import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from small_runs import small_config
from torch.utils.flop_counter import FlopCounterMode

import crisp_jax
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel import chips
from crisp_jax.recipes.grpo.step import GrpoStep
from crisp_jax.workdir.metrics import read_metrics


def test_flops_are_those_that_torch_counts_less_the_masked_scores(models):
    folder, length = models("llama", labels=1), 12
    arch = ModelFolder(folder).arch
    theirs = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        theirs(torch.ones((1, length), dtype=int)).last_hidden_state.sum().backward()
    masked = (
        3 * arch.layers * 4 * arch.heads * arch.kinds[0].mixer.head_size * length * (length - 1) / 2
    )
    groups = [EncodedGroup([1] * 7, [[1] * 5, []]), EncodedGroup([1] * 3, [[]])]
    ours = pass_flops(Decoder(arch, labels=1, tuning=Tuning()), groups, backward=True)
    assert ours == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)


def test_a_prompt_counts_once_for_all_of_its_responses(models):
    model = Decoder(ModelFolder(models()).arch)

    def flops(*lengths):
        return pass_flops(model, [EncodedGroup([1] * 7, [[1] * n for n in lengths])])

    prompt = 2 * flops(1) - flops(1, 1)
    assert flops(3, 5) == pytest.approx(flops(3) + flops(5) - prompt)
    assert flops(5) > flops(3) > prompt > 0


def test_only_known_chips_have_a_peak():
    assert chips.peak_flops([SimpleNamespace(device_kind="TPU v5 lite")] * 4) == 4 * 197e12
    assert chips.peak_flops([SimpleNamespace(device_kind="cpu")]) is None


def test_a_run_logs_its_speed_and_traces_the_chosen_steps(models, tmp_path, monkeypatch):
    monkeypatch.setitem(chips._PEAK_FLOPS, "cpu", 1e9)
    config = small_config(models, "logging.profile_steps=(2,2)")
    crisp_jax.train_reward_model(config, tmp_path)
    rows = read_metrics(tmp_path / "rm")
    assert len(rows) == 2
    for row in rows:
        assert row["tokens_per_second"] == pytest.approx(row["tokens"] / row["step_seconds"])
        np.testing.assert_allclose(row["mfu"], row["flops_per_second"] / 8e9)
        assert row["mfu"] > 0
    (trace,) = (tmp_path / "rm" / "tensorboard").rglob("*.xplane.pb")
    assert b"microbatch_gradients" in trace.read_bytes()


def test_a_slow_rollout_is_logged_in_its_own_step(models, tmp_path, monkeypatch):
    next_groups, delay = GrpoStep.next_groups, 1.0

    def slow_in_the_last(self, step):
        time.sleep(delay * (step == 1))
        return next_groups(self, step)

    monkeypatch.setattr(GrpoStep, "next_groups", slow_in_the_last)
    config = small_config(models, f"grpo.reward_model={models(labels=1)}", "grpo.rewards.ngs=0.0")
    config.stages = ("calibrate", "grpo")
    crisp_jax.run_pipeline(config, tmp_path)
    _, last = (row for row in read_metrics(tmp_path / "policy") if row["kind"] == "train")
    assert last["step_seconds"] > delay
