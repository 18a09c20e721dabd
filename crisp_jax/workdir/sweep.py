"""A sweep's folder: the index of its trials, each of which is a workdir."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from pydantic import BaseModel

from crisp_jax.workdir.files import parse, read_json, write_json
from data_gen.common.errors import InputError

MAX_RUNS = 200
SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1


class _Trial(BaseModel):
    name: str


class _Sweep(BaseModel):
    trials: list[_Trial]


def trial_names(sweep: epath.Path) -> list[str]:
    """The folders of a sweep's trials, in order."""
    path = sweep / SWEEP_FILE
    index = parse(
        path, read_json(path, SWEEP_VERSION), _Sweep, "Remove it, and run the sweep again"
    )
    return [trial.name for trial in index.trials]


def write_index(sweep: epath.Path, trials: Sequence[Mapping[str, Any]]) -> None:
    if (sweep / "config.json").exists():
        raise InputError(f"{sweep} is the workdir of a single run. Give the sweep a new one.")
    path = sweep / SWEEP_FILE
    if not path.exists() or trial_names(sweep) != [trial["name"] for trial in trials]:
        write_json(path, {"version": SWEEP_VERSION, "trials": trials})
