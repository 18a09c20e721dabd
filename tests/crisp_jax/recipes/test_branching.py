"""`init_from=WORKDIR@STEP`, and an `init_from` that has one of its own."""

import json
import shutil

import pytest
from small_runs import small_config

import crisp_jax
from crisp_jax.workdir.rollouts import read_rollouts
from crisp_jax.workflows import runs
from crisp_jax.workflows.dry_run import count_run
from crisp_jax.workflows.planning.schedule import schedules_of
from crisp_jax.workflows.settings import Settings

SETTINGS = (
    *("stages=rm,sft,calibrate,grpo", "grpo.rewards=rm,length", "grpo.kl_weight=0.1"),
    *("grpo.steps=4", "grpo.batch_size=2", "grpo.eval_prompts=2", "grpo.schedule=cosine"),
    *("policy.format=plain", "policy.rationale_budget=0", "policy.max_response_length=16"),
    *("checkpoint.every=1", "checkpoint.keep=4", "logging.rollouts_every=1"),
)
POLICY = {"eos_token_id": list(range(94, 190))}  # Responses of about four tokens.


@pytest.fixture(scope="module")
def config_for(models, runtime):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "make_runtime", lambda shared: runtime)
        yield lambda *more: small_config(
            models, f"policy.model={models(**POLICY)}", *SETTINGS, *more
        )


@pytest.fixture(scope="module")
def trunk(config_for, tmp_path_factory):
    """GRPO in a workdir of its own, whose scorer and warm start are in another."""
    folder = tmp_path_factory.mktemp("runs")
    crisp_jax.run_pipeline(config_for("stages=rm,sft"), folder / "shared")
    crisp_jax.train_grpo(config_for(f"init_from={folder}/shared"), folder / "trunk")
    return folder / "trunk"


def logged(workdir):
    rows = crisp_jax.read_metrics(workdir / "policy")
    return [{k: v for k, v in row.items() if "second" not in k and k != "time"} for row in rows]


def prompts(workdir, *steps):
    rows = read_rollouts(workdir / "policy", 9)
    return [r["prompt"] for r in rows if r["step"] in steps][::2]


def weights(workdir):
    return (workdir / "policy/model.safetensors").read_bytes()


def test_with_nothing_changed_a_branch_of_a_branch_equals_the_original(config_for, trunk, tmp_path):
    crisp_jax.run_pipeline(config_for(f"init_from={trunk}@1"), tmp_path / "first")
    crisp_jax.run_pipeline(config_for(f"init_from={tmp_path}/first@2"), tmp_path / "second")
    assert all(row["kl"] > 0 and row["grad_norm"] > 0 for row in logged(trunk)[1:])
    assert logged(tmp_path / "first") == logged(trunk)[1:]
    assert logged(tmp_path / "second") == logged(trunk)[2:]
    assert weights(tmp_path / "second") == weights(tmp_path / "first") == weights(trunk)
    assert not (tmp_path / "first/rm").exists() and not (tmp_path / "first/sft").exists()

    shutil.rmtree(tmp_path / "first/policy/checkpoints")  # The second has its own by now.
    config = config_for(f"init_from={tmp_path}/first@2", "grpo.steps=5")
    crisp_jax.run_pipeline(config, tmp_path / "second")
    assert [row["step"] for row in logged(tmp_path / "second")] == [3, 4, 5]


def test_a_sweeps_branches_go_on_from_one_place_in_the_data_and_the_budget(
    config_for, trunk, tmp_path
):
    flags = "grpo.steps=0", "grpo.responses=16", "sweep.grid.grpo.batch_size=2,4"
    crisp_jax.run_sweep(config_for(f"init_from={trunk}@2", *flags), tmp_path)
    small, large = (tmp_path / f"grpo.batch_size={size},seed=0" for size in (2, 4))
    assert [(row["step"], row["responses"]) for row in logged(small)] == [(3, 12), (4, 16)]
    assert [(row["step"], row["responses"]) for row in logged(large)] == [(3, 16)]
    assert prompts(large, 3) == prompts(small, 3, 4) == prompts(trunk, 3, 4)
    assert len(set(prompts(large, 3))) > 2
    assert "by chip-hours" in (tmp_path / "report.html").read_text()


def test_plans_and_call_counts_take_only_a_branchs_own_steps(config_for, trunk, tmp_path):
    def planned(*flags):
        return schedules_of(Settings(config_for(f"init_from={trunk}@3", *flags)))["grpo"].steps

    assert planned() == 1
    assert planned("grpo.steps=0", "grpo.responses=28", "grpo.batch_size=4") == 2

    (tmp_path / "own.py").write_text(
        "def one(completions, **_):\n    return [1] * len(completions)"
    )
    reward = f"grpo.rewards=rm,python:{tmp_path}/own.py:one"

    def scored(init_from):
        (note,) = count_run(config_for(f"init_from={init_from}", reward), tmp_path, "grpo").notes
        return int(note.partition("up to ")[2].split()[0])

    assert scored(trunk) - scored(f"{trunk}@3") == 3 * 2 * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init_from={trunk}@7"], "no checkpoint of step 7. It has 1, 2, 3, 4"),
        (["init_from={trunk}@4"], "end at step 4, and it branches at step 4"),
        (["init_from={trunk.parent}/shared@1"], "no GRPO run to branch from"),
        (["init_from={trunk}@2", "grpo.lora_rank=2"], "can't go on with grpo.lora_rank"),
        (["init_from={trunk}@2", "grpo.max_staleness=1"], "can't go on with grpo.max_staleness"),
    ],
)
def test_a_branch_that_cannot_go_on_is_refused(config_for, trunk, tmp_path, overrides, message):
    config = config_for(*(override.format(trunk=trunk) for override in overrides))
    with pytest.raises(crisp_jax.InputError, match=message):
        crisp_jax.run_pipeline(config, tmp_path)
    assert not (tmp_path / "policy").exists()


def test_a_branch_is_refused_if_its_reference_has_changed(config_for, trunk, tmp_path):
    shutil.copytree(trunk, tmp_path / "trunk")
    record = json.loads((trunk / "policy/run.json").read_text())
    record["settings"]["fingerprint"]["policy"] = "another"
    (tmp_path / "trunk/policy/run.json").write_text(json.dumps(record))
    with pytest.raises(crisp_jax.InputError, match="started from other weights"):
        crisp_jax.run_pipeline(config_for(f"init_from={tmp_path}/trunk@2"), tmp_path / "branch")


def test_init_from_finds_the_models_that_its_workdir_took_from_another(config_for, trunk, tmp_path):
    _, run = runs.open_run(config_for(f"init_from={trunk}"), tmp_path)
    assert run.require("rm").name == str(trunk.parent / "shared/rm")
    assert run.start_of("policy").name == str(trunk / "policy")
