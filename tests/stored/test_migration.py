"""Workdirs of version 1, under a release whose keys, defaults and arithmetic have changed."""

import json
import shutil
from pathlib import Path

import make_released as stored
import pytest
from pydantic import create_model

import crisp_jax
from crisp_jax.config.training import BLOCKS, RmConfig
from crisp_jax.workdir import migration
from crisp_jax.workflows.pipeline import check_stages
from crisp_jax.workflows.runs import open_run
from data_gen.common.settings import flatten

UNBROKEN = json.loads((stored.FOLDER / "unbroken.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch, runtime):
    for name in ("workdir", "released"):
        shutil.copytree(stored.FOLDER.parent / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "released")
    monkeypatch.setattr("crisp_jax.workflows.runs.make_runtime", lambda config: runtime)


def finish(name, stage, config=None):
    """The rows that the stage logs in all, and the notices of its last start."""
    before = crisp_jax.read_metrics(f"{name}/{stage}")
    crisp_jax.run_pipeline(config or stored.config_of(name), name)
    rows = crisp_jax.read_metrics(f"{name}/{stage}")
    assert rows[: len(before)] == before != rows
    return rows, json.loads(Path(name, stage, "run.json").read_text())["starts"][-1]["notices"]


def test_a_stored_lora_run_has_no_adapters_in_its_experts():
    found = migration.migrated({"rm": {"lora_rank": 8}, "sft": {"lora_rank": 0}}, 1)
    assert (found["rm"]["lora_experts"], found["sft"]["lora_experts"]) == (False, True)


def test_the_migration_gives_exactly_todays_keys():
    released = json.loads(Path(migration.__file__).with_name("released_defaults.json").read_text())
    today = crisp_jax.default_config().to_dict()
    for key in ("stages", "eval", "llm"):  # No stage stores these.
        del today[key]
    assert dict(flatten(migration.migrated(released, 1))).keys() == dict(flatten(today)).keys()


def test_a_run_takes_the_releases_remaining_steps_though_a_default_has_changed(monkeypatch):
    changed = create_model("Changed", __base__=RmConfig, b1=(float, 0.5))
    monkeypatch.setitem(BLOCKS, "rm", changed)
    assert stored.config_of("adapters").rm.b1 == 0.5
    rows, notices = finish("adapters", "rm")
    for row, released in zip(rows, UNBROKEN["adapters"], strict=True):
        assert {key: row[key] for key in released} == pytest.approx(released, rel=2e-3)
    assert not any(notice.startswith("From step") for notice in notices)
    settings, _ = open_run(stored.config_of("adapters"), "adapters")  # Its run.json is new by now.
    assert (settings.blocks["rm"].b1, settings.shared.checkpoint.minutes) == (0.9, 10)


def test_a_key_that_only_one_side_has_is_refused(monkeypatch):
    path = Path("adapters/rm/run.json")
    record = json.loads(path.read_text())
    record["settings"]["rm"]["gone"] = 1
    path.write_text(json.dumps(record))
    monkeypatch.setitem(BLOCKS, "rm", create_model("More", __base__=RmConfig, new=(int, 2)))
    with pytest.raises(crisp_jax.InputError) as error:
        check_stages(*open_run(stored.config_of("adapters"), "adapters"))
    assert "rm.gone: 1 -> (absent)" in str(error.value)
    assert "rm.new: (absent) -> 2" in str(error.value)


def test_data_that_is_read_otherwise_continues_and_says_so():
    rows, notices = finish("cultures", "rm")
    assert rows[3]["step"] == 4 and rows[-1]["step"] == 2 * UNBROKEN["cultures"][-1]["step"]
    assert any("not told it" in notice for notice in notices)
    assert any(notice.startswith("From step 4: ") and "culture" in notice for notice in notices)
    assert "0.500, which is not clearly above chance" in notices[-1]
    assert not json.loads(Path("cultures/rm/crisp.json").read_text())["reads_culture"]


def test_other_data_is_still_refused():
    Path("cultures.jsonl").write_text(Path("../workdir/pairs.jsonl").read_text())
    with pytest.raises(crisp_jax.InputError, match="fingerprint.data"):
        crisp_jax.train_reward_model(stored.config_of("cultures"), "cultures")


def test_grpo_goes_on_with_its_carried_groups_and_names_the_fixes_that_change_its_steps():
    rows, notices = finish("policy", "policy")
    for row, released in zip(rows, UNBROKEN["policy"], strict=True):
        assert (row["step"], row["responses"]) == (released["step"], released["responses"])
        assert row["learning_rate"] == pytest.approx(released["learning_rate"])
    assert rows[3]["kl"] > 0  # Adapters start at zero, so these are the stored ones.
    changes = [notice for notice in notices if notice.startswith("From step 4: ")]
    assert len(changes) == 2 and "KL" in changes[0] and "top-p" in changes[1]
