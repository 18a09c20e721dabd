"""Reads what runs and sweeps left in their folders."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict
from pydantic import BaseModel

from crisp_jax.evals.registry import evaluations
from crisp_jax.evals.results import Figure, Index, Result
from crisp_jax.metrics import read_metrics
from crisp_jax.run import VERSION as RUN_VERSION
from crisp_jax.statistics import Estimate
from crisp_jax.storage import check_version, parse, read_json
from data_gen.errors import InputError
from data_gen.records import read_rows

STAGES = {"rm": "Reward model", "ngs": "NGS", "sft": "SFT", "dpo": "DPO", "policy": "GRPO"}
MAX_RUNS = 200
SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1
_STAGE_VERSION = _SAMPLES_VERSION = 1  # Of a trainer's run.json and GRPO's samples.jsonl.


class _Trial(BaseModel):
    name: str


class _Sweep(BaseModel):
    trials: list[_Trial]


@dataclasses.dataclass
class StoredRun:
    """One workdir.

    Attributes:
        config: by dotted key.
        figures: by their keys in results.json: first the trainers', then the evaluations'.
        left_out: by evaluation, why it has no result.
    """

    name: str
    config: dict[str, Any]
    figures: dict[str, Figure]
    results: dict[str, Result]
    left_out: dict[str, str]
    metrics: dict[str, list[dict[str, Any]]]
    samples: list[dict[str, Any]]


def read_runs(workdirs: Sequence[epath.Path]) -> tuple[list[StoredRun], list[str]]:
    """The runs in these workdirs and sweeps, and the names of trials that have not started."""
    folders, waiting = [], []
    for workdir in workdirs:
        if (workdir / SWEEP_FILE).exists():
            for name in trial_names(workdir):
                if (workdir / name / "config.json").exists():
                    folders.append(workdir / name)
                else:
                    waiting.append(name)
        elif (workdir / "config.json").exists():
            folders.append(workdir)
        else:
            raise InputError(f"{workdir} is not a workdir or a sweep. Give one that crisp made.")
    folders = list(dict.fromkeys(folders))
    if not 0 < len(folders) <= MAX_RUNS:
        raise InputError(f"A report shows 1 to {MAX_RUNS} runs, and {len(folders)} were found.")
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{folder.parent.name}/{folder.name}" for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    return [_read_run(*pair) for pair in zip(names, folders, strict=True)], waiting


def trial_names(sweep: epath.Path) -> list[str]:
    """The folders of a sweep's trials, in order."""
    path = sweep / SWEEP_FILE
    index = parse(
        path, read_json(path, SWEEP_VERSION), _Sweep, "Remove it, and run the sweep again"
    )
    return [trial.name for trial in index.trials]


def trained_settings(stage: epath.Path) -> dict[str, Any]:
    """The part of the config that a stage's folder was trained with."""
    path = stage / "run.json"
    settings = read_json(path, _STAGE_VERSION).get("settings", {}) if path.exists() else {}
    return {key: value for key, value in settings.items() if key != "fingerprint"}


def _read_run(name: str, folder: epath.Path) -> StoredRun:
    config = read_json(folder / "config.json", RUN_VERSION).get("config")
    if not isinstance(config, dict):
        raise InputError(f"{folder} is not a workdir, though it may be a model's folder in one.")
    for stage in STAGES:  # A later command may have stored another config.
        config |= trained_settings(folder / stage)
    index = Index.load(folder / "eval")
    # A user's own evaluation is shown too, though this process may not have registered it.
    order = dict.fromkeys([*evaluations(), *index.evaluations])
    files = {key: folder / "eval" / f"{key}.json" for key in order}
    results = {key: Result.load(file) for key, file in files.items() if file.exists()}
    recorded = folder / "results.json"
    numbers = read_json(recorded, RUN_VERSION) if recorded.exists() else {}
    figures = {
        key: Figure(
            key=key,
            label=key,
            estimate=Estimate(
                value=value, low=numbers.get(f"{key}.low"), high=numbers.get(f"{key}.high")
            ),
        )
        for key, value in numbers.items()
        if isinstance(value, int | float)
        and "." in key
        and key.partition(".")[0] not in order
        and not key.endswith((".low", ".high"))
    }
    for key, result in results.items():
        figures |= {f"{key}.{figure.key}": figure for figure in result.figures}
        now = index.weights
        if changed := [stage for stage, then in result.weights.items() if now.get(stage) != then]:
            result.warnings.append(f"This was measured before {changed[0]} was trained further.")
    reasons = index.left_out
    left_out = {
        key: reasons.get(key, f"Run `crisp eval {key}`.") for key in order if key not in results
    }
    metrics = {stage: rows for stage in STAGES if (rows := read_metrics(folder / stage))}
    stored = folder / "policy" / "samples.jsonl"
    samples = [row for _, row in read_rows(stored)] if stored.exists() else []
    for row in samples:
        check_version(stored, row, _SAMPLES_VERSION)
    flat = flatten_dict(config, sep=".")
    flat = {key: json.dumps(v) if isinstance(v, list) else v for key, v in flat.items()}
    return StoredRun(name, flat, figures, results, left_out, metrics, samples)
