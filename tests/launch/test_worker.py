import subprocess

import pytest
from launch_kit import POD, Kit, wait_for

from pods.job import stored


@pytest.fixture
def kit(tmp_path):
    kit = Kit(tmp_path)
    kit.checkout.rename(tmp_path / "source")
    words = [*POD, "--grace-seconds=1", "--secret=HF_TOKEN=hub", "--", "run"]
    (tmp_path / "source/job.words").write_bytes(stored(words))
    yield kit
    worker(kit, "kill")


def worker(kit, *words):
    command = ["bash", kit.root / "source/launch/worker.sh", *words]
    return subprocess.check_output(command, env=kit.env, text=True, timeout=60)


def start(kit, body):
    kit.crisp_does(body)
    worker(kit, "install")
    worker(kit, "start", "v6e-8")


def state(kit):
    return worker(kit, "status").split()[1]


@pytest.mark.parametrize(("trap", "status"), [("exit 75", "75"), ("-", "143"), ("", "137")])
def test_a_job_is_asked_to_stop_and_then_killed(kit, trap, status):
    start(kit, f"trap '{trap}' TERM; touch $KIT/up; while :; do sleep 0.05; done")
    wait_for((kit.root / "up").exists)
    assert state(kit) == "running"
    worker(kit, "stop")
    assert state(kit) == status
    assert "gs://bucket/jobs/pod/logs/" in (kit.root / "calls").read_text()


@pytest.mark.parametrize(("refusal", "status"), [("PERMISSION_DENIED", "2"), ("UNAVAILABLE", "1")])
def test_only_a_secret_that_is_refused_is_a_mistake(kit, refusal, status):
    kit.env["SECRET"] = f"echo {refusal} >&2; exit 1"
    start(kit, "exit 0")
    wait_for(lambda: state(kit) != "running")
    assert state(kit) == status
    assert refusal in (kit.root / "log").read_text()
