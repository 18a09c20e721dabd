"""Some of GRPO's training rollouts, in a file for each step that logs them."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from crisp_jax.workdir.files import read_json, write_json

VERSION = 1
_FOLDER = "rollouts"


def write_rollouts(stage: epath.Path, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
    write_json(
        stage / _FOLDER / f"{step:08}.json", {"version": VERSION, "step": step, "rows": rows}
    )


def read_rollouts(stage: epath.Path, most_steps: int) -> list[dict[str, Any]]:
    """The rows of the first and the last logged step, and of others at even intervals."""
    files, found = sorted((stage / _FOLDER).glob("*.json")), []
    places = {round(i * (len(files) - 1) / (most_steps - 1)) for i in range(most_steps)}
    for file in (file for place, file in enumerate(files) if place in places):
        logged = read_json(file, VERSION)
        found += [{"step": logged["step"], **row} for row in logged["rows"]]
    return found
