"""A sweep's folder: the index of its trials, each of which is a workdir."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath
from pydantic import BaseModel, model_validator

from crisp_jax.workdir.files import parse, read_json, write_json
from data_gen.common.errors import InputError
from data_gen.common.settings import checked

MAX_RUNS = 200
SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1


class Published(BaseModel):
    """What a sweep's report shows, and the figures to put beside its own."""

    baseline: str = ""  # A setting. By default, the first.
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
    overrides: dict[str, Any] = {}
    swept: dict[str, Any] = {}

    @property
    def setting(self) -> str:
        """What it shares with the trials that differ only in their seed, in a few words."""
        values = self.swept if self.variants else self.overrides
        values = dict(sorted(values.items(), key=lambda item: not isinstance(item[1], str)))
        ends = [key.rpartition(".")[2] for key in values]
        words = [*self.variants.values()]
        for (key, value), end in zip(values.items(), ends, strict=True):
            name = end if ends.count(end) == 1 else key
            if isinstance(value, bool):
                words.append(name if value else f"no {name}")
            elif isinstance(value, list | tuple):
                words.append(" + ".join(map(str, value)) or f"no {name}")
            else:
                words.append(value if isinstance(value, str) and value else f"{name}={value}")
        return ", ".join(words) or "default"


class Index(Published):
    trials: list[_Trial]

    @model_validator(mode="after")
    def _has_its_baseline(self) -> Self:
        settings = dict.fromkeys(trial.setting for trial in self.trials)
        if self.baseline and self.baseline not in settings:
            raise InputError(
                f"sweep.baseline is {self.baseline!r}. Give one of the settings: "
                f"{', '.join(map(repr, settings))}."
            )
        return self


def read_index(sweep: epath.Path) -> Index:
    path = sweep / SWEEP_FILE
    return parse(path, read_json(path, SWEEP_VERSION), Index, "Remove it, and run the sweep again")


def find_index(folder: epath.Path) -> Index | None:
    return read_index(folder) if (folder / SWEEP_FILE).exists() else None


def write_index(
    sweep: epath.Path, trials: Sequence[Mapping[str, Any]], published: Published
) -> None:
    if (sweep / "config.json").exists():
        raise InputError(f"{sweep} is the workdir of a single run. Give the sweep a new one.")
    path, index = sweep / SWEEP_FILE, {"trials": trials, **published.model_dump()}
    wanted = checked(Index, index, "sweep").model_dump_json()
    if not path.exists() or read_index(sweep).model_dump_json() != wanted:
        write_json(path, {"version": SWEEP_VERSION, **index})
