"""Files and folders that behave alike on a disk and in a bucket."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from data_gen.common.errors import InputError
from data_gen.common.outages import check_outage

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder() -> Path:
    """Where compiled programs, and copies of models and rows, are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crisp-jax"


def entries_of(folder: epath.Path) -> dict[epath.Path, bool]:
    """What is in a folder, if it exists, and whether each is a file.

    A bucket may hold an empty object for the folder itself, which `iterdir` gives as its child.
    """
    if "://" not in str(folder):
        return {
            path: path.is_file() for path in sorted(folder.iterdir() if folder.is_dir() else ())
        }
    store, own = fsspec.url_to_fs(str(folder))
    try:
        kinds = {entry["name"].rstrip("/"): entry["type"] for entry in store.ls(own, detail=True)}
    except FileNotFoundError:
        return {}
    kinds.pop(own.rstrip("/"), None)
    return {folder / name.rpartition("/")[2]: kinds[name] == "file" for name in sorted(kinds)}


def files_in(folder: epath.Path) -> list[epath.Path]:
    return [path for path, is_file in entries_of(folder).items() if is_file]


@contextlib.contextmanager
def atomic_writer(path: epath.PathLike) -> Iterator[Any]:
    """A binary file that takes the place of `path` once the block ends without an error."""
    path = epath.Path(path)
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"  # Processes may share a path.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if "://" in str(path):  # A bucket has no rename, and takes an object whole or not at all.
            yield (buffer := io.BytesIO())
            path.write_bytes(buffer.getvalue())
            return
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if "://" in str(path):
            check_outage(error, path)
        raise InputError(f"Can't write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def explain_full_disk() -> Iterator[None]:
    """Says how to go on after a lack of space."""
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not (isinstance(cause, OSError) and cause.errno in _NO_SPACE):
            raise
        raise InputError(
            f"{cause.filename or 'A file'} could not be written ({cause.strerror}). The last "
            "checkpoint is intact: free some space, and run the same command again."
        ) from error
