"""CSV files that a spreadsheet opens as they are meant."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from data_gen.common.files import atomic_writer

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_csv(path: epath.PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes rows under all of their keys. Text that could run as a formula gains a leading '."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
    with atomic_writer(path) as file:
        file.write(text.getvalue().encode("utf-8-sig"))  # Without the mark, Excel misreads UTF-8.


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
