"""The one reader of users' files, as people really save them: it tells a format by its content."""

import codecs
import re
from collections.abc import Collection, Iterator
from typing import Any

from etils import epath

from data_gen.common.errors import InputError
from data_gen.records import limits
from data_gen.records.json_rows import json_rows
from data_gen.records.tables import fold, table_rows, workbook_rows

__all__ = ["ENDINGS", "Rows", "fold", "read_rows"]

Rows = Iterator[tuple[int, dict[str, Any]]]
ENDINGS = (".jsonl", ".json", ".csv", ".tsv", ".xlsx")
_ZIP = b"PK\x03\x04"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or has a password. Save it as a plain .xlsx",
    b"PAR1\x15": "a Parquet file. Export it as JSON Lines",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}
_JSON_START = re.compile(r"[\s\ufeff]*[\[{]")
_FENCE = re.compile(r"(\s*)```\w* *(?=\n)")


def read_rows(path: epath.PathLike, *, names: Collection[str] = ()) -> Rows:
    """Yields each row of a file with the number of the line on which it starts.

    Blank rows are skipped, and a table's cells are strings.

    Args:
        path: JSON Lines, a JSON list, a table in text, or an Excel workbook.
        names: columns that a table is likely to have. They tell its header from a title.

    Raises:
        InputError: if the file is unreadable or malformed, or is past a limit.
    """
    path, wanted = epath.Path(path), set(map(fold, names))
    data = _read_bytes(path)
    if data.startswith(_ZIP):
        yield from workbook_rows(path, data, wanted)
        return
    text = _as_text(path, data)
    del data
    if _JSON_START.match(text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        yield from json_rows(path, text)
    else:
        yield from table_rows(path, text, wanted)


def _read_bytes(path: epath.Path) -> bytes:
    most = limits.MAX_FILE_BYTES
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give one of the files in it.")
        with path.open("rb") as file:
            too_long = path.stat().length > most
            data: Any = b"" if too_long else file.read(most + 1)  # A pipe has no length.
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}.") from error
    if too_long or len(data) > most:
        raise InputError(f"{path} is over {most:,} bytes. Keep fewer rows in it.")
    return data


def _as_text(path: epath.Path, data: bytes) -> str:
    for mark, advice in _OTHER_FORMATS.items():
        if data.startswith(mark):
            raise InputError(f"{path} is {advice}.")
    text = _decode(data)
    if text is None:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", .xlsx or JSON Lines.')
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}, line {line}: there is a NUL byte. Save it as plain UTF-8 text.")
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("\n```"):  # Copied from a chat.
        return fence[1] + text.rstrip()[fence.end() : -len("```")]
    return text


def _decode(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        # Excel's Western encoding has lone accents. Longer runs are another script, or UTF-8
        # with a damaged byte, and would be read as nonsense.
        if encoding == "cp1252" and re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]", data):
            return None
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
