"""Some of GRPO's training rollouts, in a file for each step that logs them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from crisp_jax.workdir.files import check_version, write_text
from data_gen.records import read_rows

VERSION = 1
_FOLDER = "rollouts"


def write_rollouts(stage: epath.Path, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
    lines = (json.dumps({"version": VERSION, "step": step, **row}) + "\n" for row in rows)
    write_text(stage / _FOLDER / f"{step:08}.jsonl", "".join(lines))


def read_rollouts(stage: epath.Path, most_steps: int) -> list[dict[str, Any]]:
    """The rows of the first and the last logged step, and of others at even intervals."""
    files, found = sorted((stage / _FOLDER).glob("*.jsonl")), []
    places = {round(i * (len(files) - 1) / (most_steps - 1)) for i in range(most_steps)}
    for file in (file for place, file in enumerate(files) if place in places):
        for _, row in read_rows(file):
            check_version(file, row, VERSION)
            found.append(row)
    return found
