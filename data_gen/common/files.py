"""Writes a file whole or not at all, on a disk or in a bucket."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from data_gen.common.errors import InputError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder() -> Path:
    """Where compiled programs, and copies of models and rows, are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crisp-jax"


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
