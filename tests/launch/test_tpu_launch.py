"""What the launcher does before it needs the cloud. tests/cloud has the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from launch_kit import LAUNCH, NEW_POD, Kit, write_script


@pytest.fixture
def kit(tmp_path):
    return Kit(tmp_path)


def test_a_dry_run_prints_every_command_and_runs_none(kit):
    options = "--slices", "2", "--release", "--dry-run"
    status, output = kit.launch("submit", *NEW_POD, *options, "--", "run")
    assert status == 0, output
    assert all(line.startswith("gcloud ") for line in output.splitlines())
    wanted = "job.tar.gz", "instances create", "--node-count=2", "crisp@pod-1", "resources delete"
    places = [output.index(words) for words in wanted]
    assert places == sorted(places)
    assert not (kit.root / "calls").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--name", "Big Pod", "--", "run"], "give --name"),
        (["--bucket", "/tmp/runs", "--", "run"], "give --bucket"),
        (["--accelerator", "v5e-64", "--", "run"], "v5litepod-64"),
        (["--accelerator", "tpu7x-8", "--", "run"], "launch/gke.py"),
        (["--slices", "0", "--", "run"], "--slices: give a count"),
        (["--secret", "HF_TOKEN=hf_abc", "--", "run"], "not the token itself"),
        (["--env", "HF_TOKEN=hf_abc", "--", "run"], "must come from a secret"),
        (["--config", "planted"], "go after --"),
        (["--model"], "expected one argument"),
        ([], "give crisp's arguments"),
        (["--", "run", "--workdir", "runs/a"], "gs://bucket/runs/pod"),
        (["--", "run", "--workdir=/data/a"], "lost when the job restarts"),
    ],
)
def test_a_mistake_is_refused_before_gcloud_is_called(kit, words, message):
    status, output = kit.launch("submit", *NEW_POD, *words)
    assert (status, (kit.root / "calls").exists()) == (2, False)
    assert message in output and "hf_abc" not in output


def test_nothing_is_created_for_a_job_that_fails_its_check(kit):
    job = "--", "run", "--config.mistyped=1"
    status, output = kit.launch("submit", *NEW_POD, *job)
    assert status == 2 and "nothing was created" in output
    assert "create" not in (kit.root / "calls").read_text()
    assert kit.launch("submit", *NEW_POD, "--no-check", *job)[0] == 0
    assert "instances create" in (kit.root / "calls").read_text()


def test_a_job_is_not_submitted_twice(kit):
    write_script(kit.root / "bin/gcloud", "echo pod-supervisor")
    status, output = kit.launch("submit", *NEW_POD, "--", "run")
    assert status == 2 and "running already" in output


def test_local_processes_end_together_with_the_first_failure(tmp_path):
    body = 'echo "$CRISP_PROCESS_ID/$CRISP_NUM_PROCESSES $1"; ((CRISP_PROCESS_ID)) || exec sleep 60'
    write_script(tmp_path / "crisp", f"{body}; exit 2")
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CRISP_GRACE_SECONDS": "0"}
    command = [LAUNCH / "local.sh", "2", "a $b"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    assert sorted(done.stdout.splitlines()) == ["0/2 a $b", "1/2 a $b"]


def test_the_scripts_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    scripts = [f"launch/{script.name}" for script in LAUNCH.glob("*.sh")]
    subprocess.run([shellcheck, "-x", *scripts], cwd=LAUNCH.parent, check=True)
