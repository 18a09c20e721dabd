import errno
import math
import signal
import struct

import pytest
from etils import epath
from flaky_bucket import URL

from crisp_jax.parallel import hosts
from crisp_jax.workdir.metrics import MetricsLog, read_metrics
from crisp_jax.workdir.results import check_workdir
from data_gen.common.errors import InputError


def log_steps(folder, steps, loss):
    log = MetricsLog(epath.Path(folder))
    for step in steps:
        log.write("train", step, {"loss": loss})
    log.flush()


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.cloud)])
def test_a_resumed_log_has_each_step_once(tmp_path, request, remote):
    if remote:
        request.getfixturevalue("bucket")
    folder = f"{URL}/rm" if remote else tmp_path / "rm"
    log_steps(folder, [1, 2, 3], 0.5)
    log_steps(folder, [3, 4], math.nan)
    rows = [(row["step"], row["loss"]) for row in read_metrics(folder)]
    assert rows == [(1, 0.5), (2, 0.5), (3, None), (4, None)]
    assert len(list((epath.Path(folder) / "tensorboard").iterdir())) == 2


def test_a_row_torn_by_a_kill_costs_no_other(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"version": 1, "ki')
    log_steps(tmp_path, [1], 0.5)
    assert [row["step"] for row in read_metrics(tmp_path)] == [1]


def test_a_newer_log_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(InputError, match="Upgrade"):
        read_metrics(tmp_path)


def test_tensorboard_events_are_framed_as_its_own_writer_does(tmp_path):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    MetricsLog(epath.Path(tmp_path)).write("validation", 7, {"loss": 0.5, "samples": ["# é"]})
    (ours,) = (file.read_bytes() for file in (tmp_path / "tensorboard").iterdir())
    payload = ours[12 : 12 + struct.unpack("<Q", ours[:8])[0]]
    reference = RecordWriter(str(tmp_path / "reference"))
    reference.write(payload)
    reference.close()
    assert ours == (tmp_path / "reference").read_bytes()
    event = Event.FromString(payload)
    loss, samples = event.summary.value
    assert (event.step, loss.tag, loss.simple_value) == (7, "validation/loss", 0.5)
    assert '     "# é"' in samples.tensor.string_val[0].decode()


def test_a_workdir_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="can't be written .* such as --workdir"):
        check_workdir(epath.Path(tmp_path / "file/run"))


def test_a_full_disk_is_explained_and_other_faults_are_not():
    def fail(number):
        raise OSError(number, "the reason")

    with pytest.raises(InputError, match="free some space"):
        hosts.on_leader(lambda: fail(errno.ENOSPC))
    with pytest.raises(OSError, match="the reason"):
        hosts.on_leader(lambda: fail(errno.EIO))


def test_a_sigterm_after_the_last_check_still_stops_the_run():
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(hosts.Preempted), hosts.watch_for_sigterm() as should_stop:
        assert not should_stop()
        signal.raise_signal(signal.SIGTERM)
    assert should_stop()
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(("count", "index"), [("2", "2"), ("two", "0"), ("2", "")])
def test_a_wrong_host_number_is_refused(monkeypatch, count, index):
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr("jax.distributed.initialize", None)
    for key, value in {"COORDINATOR": "127.0.0.1:1", "NUM_PROCESSES": count}.items():
        monkeypatch.setenv(f"CRISP_{key}", value)
    monkeypatch.setenv("CRISP_PROCESS_ID", index)
    with pytest.raises(InputError, match="counted from 0"):
        hosts.start_hosts()
