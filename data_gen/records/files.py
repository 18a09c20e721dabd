"""Finds, reads and writes files of records, on a disk or in a bucket."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from etils import epath
from pydantic import BaseModel

from data_gen.common.cultures import culture_name
from data_gen.common.errors import InputError
from data_gen.common.files import atomic_writer
from data_gen.records import schemas, tfds
from data_gen.records.fields import field_names, parse_row, required_fields
from data_gen.records.rows import ENDINGS, Rows, fold, read_rows

T = TypeVar("T", bound=BaseModel)

# A table that we can't read is refused with advice, which is better than passing over it.
_REFUSED_ENDINGS = (".xls", ".ods", ".numbers", ".parquet")
# Any one of these fields tells a file's kind. The first match wins.
_TELLING_FIELDS: dict[type[BaseModel], set[str]] = {
    schemas.ScoredScenario: {"responses"},
    schemas.Triplet: {"appropriate", "generic", "opposite"},
    schemas.PreferencePair: {"chosen", "rejected"},
    schemas.Demonstration: {"response", "completion"},
    schemas.GroundingExample: {"rationale", "grounded"},
    schemas.Scenario: {"scenario", "question"},
    schemas.Norm: {"culture", "text"},
}


def dataset_path(path: epath.PathLike) -> epath.Path:
    """The file or folder that a config's `data.path` means. "starter" is the bundled dataset."""
    if path == "starter":
        return epath.Path(Path(__file__).parents[1] / "starter")
    found = epath.Path(os.path.expanduser(path))
    if not path or not found.exists():
        raise InputError(
            f"There is no data at {os.fspath(path)!r}. Give a file, a dataset folder or 'starter'."
        )
    return found


def data_files(path: epath.Path) -> list[epath.Path]:
    """A file itself, or the tables in a folder, without hidden files and editors' lock files."""
    if not path.is_dir():
        return [path]
    endings = (*ENDINGS, *_REFUSED_ENDINGS)
    return sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in endings and file.name[0] not in ".~"
    )


def find_records(path: epath.PathLike, kind: type[BaseModel]) -> epath.Path | None:
    """The file or TFDS folder at or under `path` that holds records of this kind, if any.

    A single file's kind is told from its first row. Scored scenarios also serve as scenarios.
    """
    path = dataset_path(path)
    kinds = [kind, schemas.ScoredScenario] if kind is schemas.Scenario else [kind]
    if not path.is_dir():
        return path if kind not in schemas.FILE_NAMES or _kind_of_file(path) in kinds else None
    for name in (schemas.FILE_NAMES[k] for k in kinds if k in schemas.FILE_NAMES):
        for ending in ENDINGS:
            if (file := path / f"{name}{ending}").exists():
                return file
        if folder := tfds.find_dataset(path, name):
            return folder
    return None


def read_records(path: epath.PathLike, kind: type[T]) -> list[T]:
    """Reads every row of a file, a dataset folder or a TFDS folder as `kind`.

    Args:
        path: where the records are.
        kind: any pydantic model. Keys match its fields in any letter case, and a table's cell may
            hold a list or an object as JSON.

    Raises:
        InputError: naming the file, line and field of the first bad row, or if there is no row.
    """
    given = dataset_path(path)
    source = find_records(given, kind) if given.is_dir() else given
    if source is None:
        name = schemas.FILE_NAMES.get(kind)
        lack = f"has no {name}.jsonl" if name else "is a folder"
        raise InputError(f"{given} {lack}. Give a file with the fields {required_fields(kind)}.")
    records = [record for _, record in iter_records(source, kind)]
    if not records:
        fields = required_fields(kind)
        raise InputError(f"{source} has no rows. Add some, with the fields {fields}.")
    return records


def iter_records(source: epath.Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Yields each record of one file or TFDS dataset, after its place: "FILE, line N"."""
    if source.is_dir():
        rows = tfds.read_dataset(source)
    else:
        rows = read_rows(source, names=field_names(kind))
    for line, row in _one_spelling_a_culture(rows) if kind in schemas.FILE_NAMES else rows:
        where = f"{source}, line {line}"
        yield where, parse_row(row, kind, where=where)


def write_records(path: epath.PathLike, records: Iterable[BaseModel]) -> None:
    """Writes JSON Lines. A reader sees the old file or the whole new one, never a part."""
    with atomic_writer(path) as file:
        for record in records:
            file.write(record.model_dump_json(exclude_none=True).encode() + b"\n")


def write_tfds(dataset_folder: epath.PathLike, output_folder: epath.PathLike) -> None:
    """Writes each kind of record in a dataset folder as a TFDS dataset under `output_folder`.

    `tfds.data_source("crisp_scored", data_dir=output_folder)` then opens one, and `read_records`
    takes `output_folder` as it takes the original. Datasets of the same name are replaced.
    """
    sources = {kind: find_records(dataset_folder, kind) for kind in schemas.FILE_NAMES}
    if not any(sources.values()):
        raise InputError(f"{dataset_folder} holds no records. Give a dataset folder.")
    for kind, source in sources.items():
        if source:
            tfds.write_dataset(kind, read_records(source, kind), epath.Path(output_folder))


def _one_spelling_a_culture(rows: Rows) -> Rows:
    """Gives "BRAZIL" and "Brazil" the spelling that came first, before ids are made from it."""
    first: dict[str, str] = {}
    for line, row in rows:
        for key, value in row.items():
            if key.strip().lower() == "culture" and isinstance(value, str):
                row[key] = first.setdefault(culture_name(value), value.strip())
        yield line, row


def _kind_of_file(path: epath.Path) -> type[BaseModel]:
    line, row = next(read_rows(path, names=field_names(*schemas.FILE_NAMES)), (0, None))
    if row is None:
        raise InputError(f"{path} has no rows. Add some, or give another file.")
    for kind, telling in _TELLING_FIELDS.items():
        if telling & set(map(fold, row)):
            return kind
    wanted = "; ".join(f"{name}: {required_fields(k)}" for k, name in schemas.FILE_NAMES.items())
    raise InputError(
        f"{path}, line {line}: no kind of record has the fields {', '.join(row)[:300]}. "
        f"Rename them to one of these sets. {wanted}."
    )
