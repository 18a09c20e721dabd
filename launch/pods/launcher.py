"""The actions that a user takes."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from pods.gcloud import Failure, gcloud, read_secrets, say
from pods.job import Job, Mistake, check_arguments, flag, make_parser, parse_job, stored
from pods.pod import Pod
from pods.supervisor import supervise

_CHECKOUT = Path(__file__).resolve().parents[2]


def act(action: str, words: list[str]) -> int:
    if action not in ("submit", "run", "status", "logs", "stop"):
        make_parser().print_help()
        return 0 if action in ("-h", "--help") else 2
    job = parse_job(words)
    if not (job.dry_run or shutil.which("gcloud")):
        raise Mistake("install the Google Cloud CLI (gcloud).")
    try:
        if action in ("submit", "run"):
            return _launch(job, words, is_submitted=action == "submit")
        return {"status": _status, "logs": _logs, "stop": _stop}[action](job, Pod(job, say))
    except Failure as error:
        say(f"{error}\nCheck `gcloud auth login`, --project, --zone and --bucket.")
        return 2


def _launch(job: Job, words: list[str], *, is_submitted: bool) -> int:
    check_arguments(job.arguments, f"{job.bucket}/runs/{job.name}", has_disk=not job.accelerator)
    if job.accelerator:
        _ = job.runtime
    with tempfile.TemporaryDirectory() as scratch:
        source = _gather(Path(scratch, "source"), words)
        if _has_supervisor(job):
            raise Mistake(f"{job.name} is running already. Stop it, or give another --name.")
        if job.accelerator and not (job.no_check or job.dry_run):
            _check(job, source)
        with tarfile.open(bundle := Path(scratch, "job.tar.gz"), "w:gz", compresslevel=1) as tar:
            tar.add(source, ".")
        gcloud("storage", "cp", str(bundle), f"{job.folder}/job.tar.gz", dry=job.dry_run)
        if is_submitted:
            _create_supervisor(job, Path(scratch, "startup.sh"))
    if is_submitted and not job.dry_run:
        say(f"Submitted. Follow {job.name} with the actions status and logs.")
        return 0
    return supervise(job, is_in_cloud=is_submitted)


def _gather(source: Path, words: list[str]) -> Path:
    """What the pod will have: the files that git tracks or would add, and the job's words."""
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    listed = subprocess.run(command, cwd=_CHECKOUT, capture_output=True)
    if listed.returncode:
        raise Mistake(f"{_CHECKOUT} is not a git checkout. Run `git init` there.")
    for name in set(os.fsdecode(listed.stdout).split("\0")[:-1]):
        file, copy = _CHECKOUT / name, source / name
        if file.exists() and not file.name.startswith(".env"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.is_dir() and not file.is_symlink():  # A submodule.
                shutil.copytree(file, copy, True, shutil.ignore_patterns(".git", ".env*"))
            else:
                shutil.copy2(file, copy, follow_symlinks=False)
    (source / "job.words").write_bytes(stored(words))
    return source


def _check(job: Job, source: Path) -> None:
    """In a copy of what the pod will have, so that a file which git ignores is missed here too."""
    crisp = shutil.which("crisp") or shutil.which(str(_CHECKOUT / ".venv/bin/crisp"))
    if not crisp:
        say("crisp is not installed here, so a mistake will show ONLY ONCE THE POD IS UP.")
        return
    env = {**os.environ, "CRISP_MODEL_MIRROR": f"{job.bucket}/models", **job.settings}
    try:
        env |= read_secrets(job.secret, flag("project", job.project))
    except Failure as error:
        if "PERMISSION_DENIED" not in str(error):
            raise
        say("You may not read the job's secrets, so the check has only your own environment.")
    slices = [f"--topology={job.accelerator}", f"--slices={job.slices}"]
    models = [f"--model={name}" for name in job.model]
    command = [os.path.abspath(crisp), "check", *slices, *models, *job.arguments]
    if subprocess.run(command, cwd=source, env=env).returncode:
        raise Mistake("nothing was created. If only this machine has that fault, give --no-check.")


def _has_supervisor(job: Job) -> bool:
    where = f"--zones={job.zone}", *flag("project", job.project)
    names = gcloud("compute", "instances", "list", *where, "--format=value(name)", dry=job.dry_run)
    return f"{job.name}-supervisor" in names.split()


def _deletion(job: Job) -> list[str]:
    return ["compute", "instances", "delete", f"{job.name}-supervisor", *job.place]


def _create_supervisor(job: Job, script: Path) -> None:
    source = f"crisp/{job.name}/source"
    script.write_text(
        "#!/bin/bash\nexport HOME=${HOME:-/root}\n"
        f"cd && {job.fetch_command} && bash {source}/launch/tpu.sh supervise {source}/job.words\n"
        f"gcloud {shlex.join(_deletion(job))} --quiet\n"
    )
    gcloud(
        *("compute", "instances", "create", f"{job.name}-supervisor", *job.place),
        *("--machine-type=e2-medium", "--image-family=debian-12", "--image-project=debian-cloud"),
        *("--scopes=cloud-platform", f"--metadata-from-file=startup-script={script}"),
        *flag("service-account", job.service_account),
        *flag("network", job.network),
        *flag("subnet", job.subnetwork),
        *["--no-address"] * job.internal_ips,
        dry=job.dry_run,
    )


def _status(job: Job, pod: Pod) -> int:
    state = pod.look()
    print(f"{job.name}: {state.kind}" + f" ({state})" * (str(state) != state.kind), flush=True)
    try:
        print(gcloud("storage", "cat", f"{job.folder}/supervisor.log", dry=job.dry_run), end="")
    except Failure as error:
        raise Mistake(
            f"{job.folder} has no log yet. A supervisor takes minutes to start."
        ) from error
    return 0


def _logs(job: Job, pod: Pod) -> int:
    pod.look()
    try:
        pod.on_workers(f"tail -n 100 -F crisp/{job.name}/log", None)
    except Failure as error:
        raise Mistake(f"the last logs are in {job.folder}/logs/.") from error
    return 0


def _stop(job: Job, pod: Pod) -> int:
    if _has_supervisor(job) or job.dry_run:
        gcloud(*_deletion(job), dry=job.dry_run)
    if pod.look().kind == "ready" or job.dry_run:
        try:
            pod.on_workers(job.worker_command("stop"), job.grace_seconds + 300)
        except Failure as error:
            say(f"Not every worker could be stopped.\n{error}")
    return 1 if job.release and not pod.release() else 0
