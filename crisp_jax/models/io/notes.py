"""crisp.json, which records how a model was prompted in training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from etils import epath
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from crisp_jax.workdir.files import parse, read_json, write_json

NOTES_FILE = "crisp.json"
NOTES_VERSION = 1


class _Notes(BaseModel, extra="allow"):
    """The file's schema. The code that reads a key chooses its default."""

    max_prompt_length: PositiveInt | None = None
    max_response_length: PositiveInt | None = None
    rationale_budget: NonNegativeInt | None = None
    format: Literal["think", "headings", "plain", "json"] | None = None
    instruction: str | None = None
    constrain: bool | None = None
    reads_culture: bool | None = None
    reads_answer: bool | None = None
    cultures: list[str] | None = None  # The cultures in its training data.
    heads: list[str] | None = None  # The cultures of a reward model's outputs after its first.


def read_notes(folder: Path) -> dict[str, Any]:
    """Returns the keys that a folder's crisp.json sets, or an empty dict if it has no such file."""
    path = folder / NOTES_FILE
    stored = read_json(path, NOTES_VERSION) if path.exists() else {}
    return parse(path, stored, _Notes).model_dump(exclude_none=True)


def write_notes(folder: epath.Path, notes: Mapping[str, Any]) -> None:
    """Writes a folder's crisp.json."""
    write_json(folder / NOTES_FILE, {**notes, "version": NOTES_VERSION})


def trained_by_us(notes: Mapping[str, Any]) -> bool:
    """Returns whether one of our recipes trained the model. Each of them records this limit."""
    return "max_response_length" in notes


def trained_by_first_release(notes: Mapping[str, Any]) -> bool:
    """Returns whether the first release, which recorded no cultures, trained the model."""
    return trained_by_us(notes) and "cultures" not in notes


def trained_length(notes: Mapping[str, Any]) -> int:
    """Returns the most tokens of a prompt and its response in training, or 0 if that is unknown."""
    return notes.get("max_prompt_length", 0) + notes.get("max_response_length", 0)
