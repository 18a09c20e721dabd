"""The cells of an Excel workbook, as text. Formulas give their saved values, and never run."""

import contextlib
import io
import warnings
import zipfile
from typing import Any

from etils import epath

from data_gen.common.errors import InputError
from data_gen.records import limits

Cells = tuple[int, list[str]]


def read_sheets(path: epath.Path, data: bytes) -> dict[str, list[Cells]]:
    """The numbered rows of each visible sheet that has any, less the blank ones."""
    import openpyxl

    try:
        _check_size(path, data)
        with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with contextlib.closing(book):
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                return {sheet.title: rows for sheet in visible if (rows := _rows(sheet))}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise InputError(
            f'{path} is damaged, or is not an .xlsx workbook. Save it as .xlsx or "CSV UTF-8".'
        ) from error


def _check_size(path: epath.Path, data: bytes) -> None:
    parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
    if sum(p.file_size for p in parts if "/media/" not in p.filename) > limits.MAX_WORKBOOK_BYTES:
        raise InputError(
            f'{path} unpacks to over {limits.MAX_WORKBOOK_BYTES:,} bytes. Save it as "CSV UTF-8".'
        )


def _rows(sheet: Any) -> list[Cells]:
    sheet.reset_dimensions()  # Some programs state a wrong size.
    rows = enumerate(sheet.iter_rows(values_only=True), 1)
    return [(number, cells) for number, row in rows if any(cells := [_text(v) for v in row])]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value)
    return text.replace("_x000D_", "").replace("\r\n", "\n").strip()  # Excel's way to write \r.
