"""Finds, reads and writes files of records, on a disk or in a bucket."""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from etils import epath
from pydantic import BaseModel

from data_gen.common.errors import InputError
from data_gen.common.files import atomic_writer, cache_folder, files_in
from data_gen.records import columnar, layouts, schemas, tfds
from data_gen.records.fields import field_names, parse_row, required_fields
from data_gen.records.reading import Reading
from data_gen.records.rows import ENDINGS, fold

T = TypeVar("T", bound=BaseModel)

# These are refused with advice, which is better than ignoring them.
_REFUSED_ENDINGS = (".xls", ".ods", ".numbers")
# Any one of these fields identifies a file's kind of record. The first match wins.
_IDENTIFYING_FIELDS: dict[type[BaseModel], set[str]] = {
    schemas.ScoredScenario: {"responses"},
    schemas.Triplet: {"appropriate", "generic", "opposite"},
    schemas.PreferencePair: {"chosen", "rejected"},
    schemas.Demonstration: {"response", "completion"},
    schemas.GroundingExample: {"rationale", "grounded"},
    schemas.Scenario: {"scenario"},
    schemas.Question: {"prompt"},
    schemas.Norm: {"culture", "text"},
}
_TRAINED_ON = (
    schemas.Scenario,
    schemas.GroundingExample,
    schemas.PreferencePair,
    schemas.Demonstration,
    schemas.Question,
)
# These columns identify a row, or are read when the same file is read as another kind of record.
_QUIETLY_IGNORED = re.compile(r"(.*_)?(id|idx|index)|unnamed.*|version|responses|score")
_ROWS_TO_IDENTIFY = 100
_DEFAULT_READING = Reading()
_LOG = logging.getLogger(__name__)


def dataset_path(path: epath.PathLike) -> epath.Path:
    """Returns the file or folder that a config's `data.path` means.

    Args:
        path: a file, a folder, a `gs://` path, `hub:NAME@SPLIT`, or "starter" for the bundled
            dataset.

    Raises:
        InputError: if nothing is there.
    """
    if path == "starter":
        return epath.Path(Path(__file__).parents[1] / "starter")
    found = epath.Path(os.path.expanduser(path))
    if not path or not (str(found).startswith(columnar.HUB) or found.exists()):
        raise InputError(
            f"There is no data at {os.fspath(path)!r}. Give a file, a dataset folder, 'starter' "
            "or hub:NAME@SPLIT."
        )
    return found


def data_files(path: epath.Path) -> list[epath.Path]:
    """Returns the path itself, or a folder's data files, without hidden files and lock files."""
    if not _is_folder(path):
        return [path]
    endings = (*ENDINGS, *_REFUSED_ENDINGS)
    return sorted(
        file
        for file in files_in(path)
        if file.name.lower().endswith(endings) and file.name[0] not in ".~"
    )


def find_records(
    path: epath.PathLike, kind: type[BaseModel], reading: Reading = _DEFAULT_READING
) -> epath.Path | None:
    """Returns the file or TFDS folder that holds records of this kind, or None.

    Args:
        path: a dataset folder, whose files are found by name, or a single file, whose kind is
            inferred from its first row.
        kind: a record class, such as `PreferencePair`. Scored scenarios also count as scenarios.
        reading: options for a single file's columns and encoding.
    """
    path = dataset_path(path)
    kinds = [kind, schemas.ScoredScenario] if kind is schemas.Scenario else [kind]
    if not _is_folder(path):
        is_identifiable = kind in _IDENTIFYING_FIELDS
        return path if not is_identifiable or _kind_of_file(path, reading) in kinds else None
    for name in (schemas.FILE_NAMES[k] for k in kinds if k in schemas.FILE_NAMES):
        for ending in ENDINGS:
            if (file := path / f"{name}{ending}").exists():
                return file
        if folder := tfds.find_dataset(path, name):
            return folder
    return None


def read_records(
    path: epath.PathLike, kind: type[T], reading: Reading = _DEFAULT_READING
) -> list[T]:
    """Returns every row of a file, a dataset folder or a TFDS folder as a `kind`.

    Args:
        path: where the records are.
        kind: any pydantic model. Keys match its fields in any letter case, and a table's cell may
            hold a list or an object as JSON.
        reading: other names for columns and cultures, and whether bad rows may be skipped.

    Raises:
        InputError: naming the file, line and field of the first bad row, or if there is no row.
    """
    given = dataset_path(path)
    source = find_records(given, kind) if _is_folder(given) else given
    if source is None:
        name = schemas.FILE_NAMES.get(kind)
        lack = f"has no {name}.jsonl" if name else "is a folder"
        raise InputError(f"{given} {lack}. Give a file with the fields {required_fields(kind)}.")
    records = [record for _, record in iter_records(source, kind, reading)]
    if not records:
        fields = required_fields(kind)
        raise InputError(f"{source} has no rows. Add some, with the fields {fields}.")
    return records


def iter_records(
    source: epath.Path, kind: type[T], reading: Reading = _DEFAULT_READING
) -> Iterator[tuple[str, T]]:
    """Yields ("FILE, line N", record) for each record of one file or TFDS dataset."""
    return ((where, record) for where, record, _ in _parsed(source, kind, reading))


def with_rows(
    path: epath.PathLike, kind: type[T], reading: Reading = _DEFAULT_READING
) -> Iterator[tuple[T, dict[str, Any]]]:
    """Yields the records that `read_records` returns, each with the row that it came from.

    The row includes the columns that `reading` leaves out, since a reward function may read them.
    """
    source = find_records(path, kind, reading) or dataset_path(path)
    for _, record, row in _parsed(source, kind, reading):
        raw = getattr(row, "raw", {})
        yield record, dict(row) | {k: v for k, v in raw.items() if fold(k) in reading.left_out}


def _parsed(source: epath.Path, kind: type[T], reading: Reading) -> Iterator[tuple[str, T, Any]]:
    spelled, unread = reading.spellings(), set[str]()

    def parse(row: dict[str, Any], where: str) -> list[tuple[str, T, Any]]:
        for key, value in row.items() if issubclass(kind, tuple(_IDENTIFYING_FIELDS)) else ():
            if fold(key) == "culture" and isinstance(value, str):
                row[key] = spelled(value)  # Before ids are made from it.
        try:
            rows = layouts.single_pairs(row) if issubclass(kind, schemas.PreferencePair) else [row]
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
        return [(where, parse_row(own, kind, where=where, unread=unread), row) for own in rows]

    parsed: Iterable[list[tuple[str, T, Any]]]
    if _is_folder(source):
        parsed = (parse(row, f"{source}, line {line}") for line, row in tfds.read_dataset(source))
    else:
        parsed = reading.parsed(source, field_names(kind), parse)
    yield from itertools.chain.from_iterable(parsed)
    names = sorted(name for name in unread if not _QUIETLY_IGNORED.fullmatch(name))
    if names and issubclass(kind, _TRAINED_ON):
        _warn_of_unread(str(source), ", ".join(names)[:300])


@functools.cache
def _warn_of_unread(source: str, names: str) -> None:
    _LOG.warning(
        "%s also holds %s, which only a reward function or a teacher can read. data.columns maps a "
        "column to one of ours, as culture=NAME, or leaves it out, as NAME=.",
        source,
        names,
    )


def from_rows(
    rows: Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]],
    folder: epath.PathLike | None = None,
) -> str:
    """Writes rows that are in memory to a file, and returns its path, for `data.path`.

    Args:
        rows: dicts or a `datasets.Dataset`, or a mapping from split names to either.
        folder: where to write the file, which is named after a hash of its content. By default, the
            user's cache folder.
    """
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as spool:
        for number, row in enumerate(columnar.with_splits(rows, "The data"), 1):
            row = row.model_dump() if isinstance(row, BaseModel) else row
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} is {row!r:.80}. Give a dict for each row.")
            line = json.dumps(dict(row), default=_plain).encode() + b"\n"
            digest.update(line)
            spool.write(line)
        path = epath.Path(folder or cache_folder() / "rows") / f"{digest.hexdigest()[:16]}.jsonl"
        spool.seek(0)
        with atomic_writer(path) as file:
            shutil.copyfileobj(spool, file)
    return str(path)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_records(path: epath.PathLike, records: Iterable[BaseModel]) -> None:
    """Writes records as JSON Lines. A reader sees the old file or the whole new one, never a part.

    Args:
        path: the file to replace, on a disk or in a bucket.
        records: pydantic models. Fields that are None are left out.
    """
    with atomic_writer(path) as file:
        for record in records:
            file.write(record.model_dump_json(exclude_none=True).encode() + b"\n")


def write_tfds(dataset_folder: epath.PathLike, output_folder: epath.PathLike) -> None:
    """Converts each kind of record in a dataset folder to a TFDS dataset.

    `tfds.data_source("crisp_scored", data_dir=output_folder)` then opens one, and `read_records`
    reads `output_folder` as it does the original.

    Args:
        dataset_folder: a folder with files such as scored.jsonl and pairs.jsonl.
        output_folder: the TFDS data directory. Datasets of the same name in it are replaced.
    """
    sources = {kind: find_records(dataset_folder, kind) for kind in schemas.FILE_NAMES}
    if not any(sources.values()):
        raise InputError(f"{dataset_folder} holds no records. Give a dataset folder.")
    for kind, source in sources.items():
        if source:
            tfds.write_dataset(kind, read_records(source, kind), epath.Path(output_folder))


def _is_folder(path: epath.Path) -> bool:
    """Returns whether a path is a folder of data files, and not a dataset saved by `datasets`."""
    return not columnar.is_dataset(path) and path.is_dir()


def _kind_of_file(path: epath.Path, reading: Reading) -> type[BaseModel]:
    rows = reading.rows(path, field_names(*_IDENTIFYING_FIELDS), on_bad=lambda *_: None)
    first = list(itertools.islice(rows, _ROWS_TO_IDENTIFY))
    if not first:
        next(reading.rows(path, ()), None)  # This raises for the first malformed row.
        raise InputError(f"{path} has no rows. Add some, or give another file.")
    faults = []
    for line, row in first:
        names = set(map(fold, row))
        try:
            if not names & {"scenario", "norm"}:
                names |= set(layouts.standardised(row).fields)
            break
        except ValueError as error:
            faults.append(f"{path}, line {line}: {error}.")
    else:
        raise InputError(faults[0])
    for kind, identifying in _IDENTIFYING_FIELDS.items():
        if identifying & names:
            return kind
    wanted = "; ".join(f"{name}: {required_fields(k)}" for k, name in schemas.FILE_NAMES.items())
    raise InputError(
        f"{path}, line {line}: no kind of record has the fields {', '.join(row)[:300]}. "
        f"Rename them, or map them with data.columns, to one of these sets. {wanted}."
    )
