"""A sweep's folder: the index of its trials, each of which is a workdir."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath
from pydantic import BaseModel, model_validator

from crisp_jax.workdir.files import parse, read_json, write_json
from data_gen.common.errors import InputError

MAX_RUNS = 200
SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1


class Published(BaseModel):
    """Figures to show beside a sweep's own."""

    figures: list[tuple[str, str]] = []  # Each column's title, and its key in results.json.
    published: list[list[str | float]] = []  # A row's variants, by their axes' names; its figures.

    @model_validator(mode="after")
    def _has_whole_rows(self) -> Self:
        for row in self.published:
            numbers = [isinstance(cell, float) for cell in row]
            if sum(numbers) != len(self.figures) or numbers != sorted(numbers):
                raise InputError(
                    f"sweep.published has the row {row}. Give the names of its variants, and then "
                    "a number for each of sweep.figures."
                )
        return self


class _Trial(BaseModel):
    name: str
    variants: dict[str, str] = {}


class Index(Published):
    trials: list[_Trial]


def read_index(sweep: epath.Path) -> Index:
    path = sweep / SWEEP_FILE
    return parse(path, read_json(path, SWEEP_VERSION), Index, "Remove it, and run the sweep again")


def trial_names(sweep: epath.Path) -> list[str]:
    """The folders of a sweep's trials, in order."""
    return [trial.name for trial in read_index(sweep).trials]


def write_index(
    sweep: epath.Path, trials: Sequence[Mapping[str, Any]], published: Published
) -> None:
    if (sweep / "config.json").exists():
        raise InputError(f"{sweep} is the workdir of a single run. Give the sweep a new one.")
    path, index = sweep / SWEEP_FILE, {"trials": trials, **published.model_dump()}
    if not path.exists() or read_index(sweep) != Index.model_validate(index):
        write_json(path, {"version": SWEEP_VERSION, **index})
