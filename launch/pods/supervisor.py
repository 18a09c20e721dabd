"""Keeps a job running until it ends: creates the pod, installs, starts, watches and restarts."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from pathlib import Path
from typing import Callable

from pods.gcloud import Failure, gcloud, say, stamped
from pods.job import Job
from pods.pod import Pod

_PATIENCE = 5  # Checks in a row that a pod, or the API, may leave unanswered.
_LONGEST_WAIT = 16  # In polls.
_STOCK_OUT = re.compile("capacity|stock.?out|not have enough resources|internal error", re.I)
_STOPPED = {"75", "143"}  # By SIGTERM: in training, and outside it.
_ENDINGS = {"done": 0, "mistake": 2, "missing": 2}
_FREE = {"stopped", "preempted", "stock-out"}  # No fault of the job's.


def supervise(job: Job, *, is_in_cloud: bool) -> int:
    """Runs a job to its end, with a journal in the bucket, and returns its status."""
    with tempfile.TemporaryDirectory() as scratch:
        journal = Path(scratch, "supervisor.log")

        def note(text: str) -> None:
            if job.dry_run:
                return
            say(text)
            with journal.open("a", encoding="utf-8") as file:
                print(stamped(text), file=file)
            with contextlib.suppress(Failure):  # The next note takes this one along.
                gcloud("storage", "cp", str(journal), f"{job.folder}/supervisor.log", seconds=60)

        supervisor = Supervisor(job, Pod(job, note, is_in_cloud=is_in_cloud), note)
        try:
            return supervisor.rehearse() if job.dry_run else supervisor.run()
        except BaseException as error:
            note(f"The supervisor ended ({error!r}). {job.name} may be up, and COST MONEY.")
            raise


class Supervisor:
    def __init__(self, job: Job, pod: Pod, note: Callable[[str], None]) -> None:
        self._job, self._pod, self._note = job, pod, note
        self._polls = 1  # To wait before the next attempt. It doubles until a pod is ready.

    def run(self) -> int:
        job, failures = self._job, 0
        while True:
            outcome = self._provide() or self._start() or self._watch()
            is_up = self._pod.look().kind in ("ready", "unknown")
            if not is_up and outcome in ("failed", "crashed", "hung", "unreachable"):
                outcome = "preempted"  # Its other hosts crash before the API says so.
            self._note(f"Outcome: {outcome}.")
            failures += outcome not in _FREE
            with contextlib.suppress(Failure):
                if outcome == "unreachable" and job.accelerator:
                    self._pod.delete()
                elif is_up:
                    self._pod.on_workers(job.worker_command("kill"), 300)
            if outcome in _ENDINGS or failures > job.max_restarts:
                return self._end(_ENDINGS.get(outcome, 1))
            time.sleep(self._polls * job.poll_seconds)
            self._polls = min(2 * self._polls, _LONGEST_WAIT)

    def rehearse(self) -> int:
        """The commands of a job that nothing interrupts."""
        if self._job.accelerator:
            self._pod.create()
        self._start()
        self._pod.on_workers(self._job.worker_command("status"), 300)
        return self._end(0)

    def _end(self, status: int) -> int:
        if self._job.release and not self._pod.release():
            status = status or 1
        logs = f"{self._job.folder}/logs/"
        self._note(f"The job ended with status {status}. The workers' logs are in {logs}.")
        return status

    def _provide(self) -> str | None:
        """Waits for a ready pod, or says why there is none. It replaces only what it can create."""
        job, has_asked, unanswered, said = self._job, False, 0, None
        while (state := self._pod.look()).kind != "ready":
            if state != said:
                self._note(f"{job.name} is {(said := state)}.")
            unanswered = unanswered + 1 if state.kind == "unknown" else 0
            if unanswered >= _PATIENCE:
                return "refused"
            if state.kind in ("pending", "unknown"):
                time.sleep(job.poll_seconds)
            elif not job.accelerator:
                self._note("Give --accelerator, so that it can be created.")
                return "missing"
            elif has_asked:
                return _why_refused(state.reason) if state.name == "FAILED" else "preempted"
            else:
                try:
                    if state.kind == "lost" and not self._pod.release():
                        return "refused"
                    self._note(f"Creating {job.name}.")
                    self._pod.create()
                except Failure as error:
                    self._note(str(error))
                    return _why_refused(str(error))
                has_asked = True
        self._polls = 1
        return None

    def _start(self) -> str | None:
        job, pod = self._job, self._pod
        self._note("Installing.")
        try:
            pod.on_workers(f"{job.fetch_command} && {job.worker_command('install')}", 1800)
            if job.model:
                pod.on_first_worker(job.worker_command("stage"), 7200)
            start = job.worker_command(f"start {pod.accelerator}")
            pod.on_workers(start, job.grace_seconds + 300)
        except Failure as error:
            self._note(str(error))
            return "failed"
        self._note("Started.")
        return None

    def _watch(self) -> str:
        missed = 0
        while True:
            try:
                report = self._pod.on_workers(self._job.worker_command("status"), 300)
            except Failure:
                report = ""
            if workers := re.findall(r"crisp-status (\w+) (-?\d+)", report):
                missed, idle = 0, min(int(seconds) for _, seconds in workers)
                if outcome := _outcome({state for state, _ in workers}):
                    return outcome
                if idle > self._job.hang_seconds:
                    return "hung"
            elif (kind := self._pod.look().kind) == "ready":
                missed += 1
                if missed >= _PATIENCE:
                    return "unreachable"
            elif kind != "unknown":  # ssh needs the API too, so its silence says nothing.
                return "preempted"
            time.sleep(self._job.poll_seconds)


def _outcome(states: set[str]) -> str | None:
    """From the workers' exit statuses. None while they are running."""
    if "2" in states:
        return "mistake"
    if states & _STOPPED:
        return "stopped"
    if states - {"0", "running"}:
        return "crashed"
    return None if "running" in states else "done"


def _why_refused(reason: str) -> str:
    """A stock-out passes. A quota, a permission or a wrong flag needs the user."""
    is_stock_out = _STOCK_OUT.search(reason) and "quota" not in reason.lower()
    return "stock-out" if is_stock_out else "refused"
