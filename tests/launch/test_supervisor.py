"""The supervisor's decisions, about a pod that follows a script."""

import pytest
from launch_kit import NEW_POD, POD

from pods.gcloud import Failure
from pods.job import parse_job
from pods.pod import State
from pods.supervisor import Supervisor

READY, ABSENT = State("ready"), State("absent")
NO_CAPACITY = "There is no more capacity in the zone"


class ScriptedPod:
    """A creation gives a failure or some states. A check gives statuses, or a state and silence."""

    accelerator = "v5litepod-16"

    def __init__(self, creations, checks):
        self.creations, self.checks = list(creations), list(checks)
        self.states, self.starts, self.deletions = [ABSENT], 0, 0

    def look(self):
        return self.states.pop(0) if self.states[1:] else self.states[0]

    def create(self):
        self.states = self.creations.pop(0)
        if isinstance(reason := self.states, str):
            self.states = [ABSENT]
            raise Failure(reason)

    def delete(self):
        self.states, self.deletions = [ABSENT], self.deletions + 1

    def release(self):
        self.delete()
        return True

    def on_workers(self, command, seconds):
        self.starts += " start " in command
        if not command.endswith("status"):
            return ""
        check = self.checks.pop(0)
        statuses, *states = check if isinstance(check, tuple) else (check,)
        self.states = states or self.states
        if not statuses:
            raise Failure("ssh failed")
        return "".join(f"crisp-status {each}\n" for each in statuses.split(","))


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("pods.supervisor.time.sleep", taken.append)
    return taken


def supervise(pod, *options, words=NEW_POD):
    notes = []
    job = parse_job([*words, "--poll-seconds=1", *options])
    status = Supervisor(job, pod, notes.append).run()
    return status, [note[9:-1] for note in notes if note.startswith("Outcome")], notes


@pytest.mark.parametrize(
    ("checks", "outcome", "is_counted", "pods"),
    [
        (["75 0,running 0"], "stopped", False, 1),
        (["143 0,1 0"], "stopped", False, 1),
        (["137 0,running 0"], "crashed", True, 1),
        (["gone 0,running 0"], "crashed", True, 1),
        (["running 9000,running 5", "running 1801,0 1900"], "hung", True, 1),
        ([""] * 5, "unreachable", True, 2),
        ([("", State("lost", "PREEMPTED"))], "preempted", False, 2),
        ([("", *[State("pending", "SUSPENDING")] * 9, State("lost"))], "preempted", False, 2),
        ([("", *[State("pending", "DELETING")] * 9, ABSENT)], "preempted", False, 2),
        ([("", *[State("pending", "REPAIRING")] * 9, READY)], "preempted", False, 1),
        ([("1 0,1 0", State("lost", "PREEMPTED"))], "preempted", False, 2),
    ],
)
def test_an_interrupted_job_is_restarted(pauses, checks, outcome, is_counted, pods):
    pod = ScriptedPod([[READY]] * pods, [*checks, "0 0,0 0"])
    assert supervise(pod, "--max-restarts=1")[:2] == (0, [outcome, "done"])
    assert (pod.starts, pod.creations, pod.look()) == (2, [], READY)
    pod = ScriptedPod([[READY]] * pods, [*checks, "0 0,0 0"])
    assert supervise(pod, "--max-restarts=0")[0] == is_counted


def test_a_stock_out_is_waited_out_ever_more_slowly_and_its_reason_is_logged(pauses):
    failed = [State("lost", "FAILED", f"queued: {NO_CAPACITY}")]
    pod = ScriptedPod([*[NO_CAPACITY] * 6, failed, [READY]], ["0 0"])
    status, outcomes, notes = supervise(pod, "--max-restarts=0")
    assert (status, outcomes) == (0, ["stock-out"] * 7 + ["done"])
    assert pauses == [1, 2, 4, 8, 16, 16, 16]
    assert NO_CAPACITY in notes and f"pod is FAILED: queued: {NO_CAPACITY}." in notes


def test_a_quota_is_not_waited_for_without_end(pauses):
    pod = ScriptedPod(["Quota 'IN_USE_ADDRESSES' exceeded: no capacity"] * 3, [])
    assert supervise(pod, "--max-restarts=2")[:2] == (1, ["refused"] * 3)


def test_a_silent_api_does_not_cost_a_running_job_its_pod(pauses):
    pod = ScriptedPod([[READY]], [("", State("unknown"))] * 20 + [("0 0", READY)])
    assert supervise(pod)[:2] == (0, ["done"])
    assert pod.deletions == 0


@pytest.mark.parametrize(("check", "status", "starts"), [("2 0,1 0", 2, 1), ("1 0,1 0", 1, 2)])
def test_a_job_that_cannot_succeed_ends_and_releases_its_pod(pauses, check, status, starts):
    pod = ScriptedPod([[READY]], [check] * 2)
    assert supervise(pod, "--max-restarts=1", "--release")[0] == status
    assert (pod.starts, pod.look()) == (starts, ABSENT)


def test_a_pod_that_the_job_cannot_create_is_never_deleted(pauses):
    pod = ScriptedPod([], [])
    pod.states = [State("lost", "STOPPED")]
    assert supervise(pod, words=POD)[:2] == (2, ["missing"])
    assert pod.deletions == 0
