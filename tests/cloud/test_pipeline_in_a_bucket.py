"""Two real processes, with their workdir, data and models in a bucket that fails."""

import re
import time
import warnings

import pytest
from etils import epath
from flaky_bucket import FAULTS, URL
from real_hosts import Hosts, finish, flags

from crisp_jax.data import planted
from crisp_jax.workdir.files import read_json
from crisp_jax.workdir.metrics import read_metrics

pytestmark = pytest.mark.cloud
ROOT = epath.Path(URL)


def command(root, workdir):
    settings = {"data.path": f"{root}/data", "eval.names": "pairs"}
    settings |= {f"{model}.model": f"{root}/model" for model in ("rm", "ngs", "policy")}
    # After this warm start some outputs are valid, so that GRPO has a gradient.
    settings |= {"sft.steps": 60, "rm.steps": 6, "grpo.steps": 16, "grpo.eval_every": 0}
    settings |= {"checkpoint.every": 0, "checkpoint.minutes": 0.03}
    return ["run", "--config=planted", f"--workdir={root}/{workdir}", *flags(settings)]


def write_inputs(root, runtime):
    planted.World(cultures=3, situations=3, scenarios=10).write(root / "data")
    planted.write_model(root / "model", 0, runtime)


@pytest.fixture(scope="module")
def disk(tmp_path_factory, runtime):
    """Holds an unbroken run of two processes."""
    write_inputs(folder := epath.Path(tmp_path_factory.mktemp("disk")), runtime)
    finish(folder, command(folder, "run"), 2)
    return folder


def supervise(logs, words, watch):
    """The hosts' output. As on a pod, a fault that outlasts a client's retries costs a restart."""
    output = ""
    for _ in range(2):
        with Hosts(logs, words, words) as hosts:
            has_succeeded = watch(hosts)
        output += hosts.output(0) + hosts.output(1)
        assert 2 not in hosts.wait(), output
        if has_succeeded:
            return output
        warnings.warn(f"The job was started again, after: {output[-6000:]}", stacklevel=1)
    pytest.fail(output)


def test_a_pipeline_killed_among_faults_ends_as_an_unbroken_one(bucket, disk, tmp_path, runtime):
    write_inputs(ROOT, runtime)
    bucket.has_placeholders = True
    bucket.fail_at_random(0.01)
    words = command(URL, "run")

    def kill_in_grpo(hosts):
        while not any("notes" in name for name in bucket.names("run/policy/checkpoints/")):
            if hosts.has_ended():
                return False
            time.sleep(0.1)
        hosts.processes[0].kill()
        return True

    supervise(tmp_path, words, kill_in_grpo)
    assert (ROOT / "run/policy/lease.json").exists()
    output = supervise(tmp_path, words, lambda hosts: hosts.wait() == [0, 0])
    assert "grpo: continuing from step" in output
    assert set(bucket.faults) == set(FAULTS), bucket.faults

    bucket.fault = lambda *_: None
    for stage in ("rm", "ngs", "sft", "policy"):
        ours, theirs = (root / "run" / stage / "model.safetensors" for root in (ROOT, disk))
        assert ours.read_bytes() == theirs.read_bytes(), stage
    steps = [row for row in read_metrics(ROOT / "run/policy") if row["kind"] == "train"]
    assert [row["step"] for row in steps] == list(range(1, 17))
    assert steps[0]["grad_norm"] > 1e-3  # At the first step the KL term has none.
    assert read_json(ROOT / "run/results.json") == read_json(disk / "run/results.json")
    assert (ROOT / "run/report.html").exists()


def test_two_processes_match_one(disk, tmp_path):
    # Later steps would sample other tokens, after rounding has moved the weights.
    finish(tmp_path, [*command(disk, "one"), "--config.grpo.steps=1"], 1)
    for stage in ("rm", "ngs", "sft", "policy"):
        one, two = (first_step(disk / name / stage) for name in ("one", "run"))
        assert one["grad_norm"] > 1e-3
        assert two == pytest.approx(one, rel=1e-3, abs=1e-5), stage


def first_step(folder):
    row = next(row for row in read_metrics(folder) if row["kind"] == "train")
    return {
        key: value for key, value in row.items() if not re.search("second|padding|idle|kind", key)
    }
