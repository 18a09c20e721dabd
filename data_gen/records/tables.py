"""Tables, in text or in a workbook: finds the header, and names each row's cells by it."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence, Set

from etils import epath

from data_gen.common.errors import InputError
from data_gen.records import limits
from data_gen.records.workbook import Cells, read_sheets

Table = Iterator[tuple[int, dict[str, str]]]
_HEADER_WITHIN = 10  # Lines from the top.
_SEPARATORS = ",\t;|"


def fold(name: str) -> str:
    """A field's name without letter case or punctuation: "Rule-of-Thumb" is "rule_of_thumb"."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def table_rows(path: epath.Path, text: str, wanted: Set[str]) -> Table:
    """The rows of CSV text with any usual separator. `wanted` holds likely columns, folded."""
    top = [line[:100_000] for line in itertools.islice(_lines(text), _HEADER_WITHIN)]
    separators = [max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", line).count) for line in top]
    guesses = [_guess_cells(line, mark) for line, mark in zip(top, separators, strict=True)]
    titles = _find_header(guesses, wanted)
    separator = separators[titles] if top else ","
    lines = itertools.islice(_lines(text), titles, None)
    return _named(path, _csv_cells(path, lines, separator, first=titles + 1), separator)


def workbook_rows(path: epath.Path, data: bytes, wanted: Set[str]) -> Table:
    """The rows of a workbook's only sheet, or of the one that has most of the wanted columns."""
    tables, matches = {}, {}
    for title, rows in read_sheets(path, data).items():
        tables[title] = rows[_find_header([cells for _, cells in rows[:_HEADER_WITHIN]], wanted) :]
        matches[title] = _matches(tables[title][0][1], wanted)
    best = [title for title in tables if matches[title] == max(matches.values())]
    if len(best) > 1:
        raise InputError(
            f"{path} has rows in several sheets: {', '.join(best)}. "
            "Put them in one, or save each sheet as a file of its own."
        )
    return _named(path, tables[best[0]] if best else [])


def _lines(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start : min(end, start + limits.MAX_ROW_CHARACTERS + 1)]
        start = end


def _guess_cells(line: str, separator: str) -> list[str]:
    if line.startswith(("# ", "sep=")):
        return []
    return re.sub(r'"[^"]*"', lambda quoted: fold(quoted[0]), line).split(separator)


def _matches(cells: Sequence[str], wanted: Set[str]) -> int:
    return len(wanted & set(map(fold, cells)))


def _find_header(top: Sequence[Sequence[str]], wanted: Set[str]) -> int:
    """The first row with most of the wanted names, else the first with two names, else 0."""
    matches = [_matches(cells, wanted) for cells in top]
    if any(matches):
        return matches.index(max(matches))
    return next((n for n, cells in enumerate(top) if sum(bool(c.strip()) for c in cells) > 1), 0)


def _csv_cells(
    path: epath.Path, lines: Iterable[str], separator: str, *, first: int
) -> Iterator[Cells]:
    most, line, length = limits.MAX_ROW_CHARACTERS, first, 0

    def counted() -> Iterator[str]:
        nonlocal length
        for text in lines:
            if (length := length + len(text)) > most:
                raise InputError(
                    f"{path}, line {line}: the row is over {most:,} characters. "
                    "Shorten it, or close its quoted cell."
                )
            yield text.rstrip(" \n") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), most + 1))
    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line, length = first + reader.line_num, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Close every quoted cell, and double the quotes in it."
        ) from error


def _named(path: epath.Path, rows: Iterable[Cells], separator: str = "") -> Table:
    """Cells under no name are dropped, unless a stray separator may have pushed them there."""
    header: list[str] = []
    for line, raw in rows:
        cells = [unicodedata.normalize("NFC", cell.strip()) for cell in raw]
        if not any(cells):
            continue
        if not header:
            header = cells
            names = [fold(name) or name for name in header if name]
            if len(set(names)) < len(names):
                raise InputError(f"{path}, line {line}: two columns share a name. Rename one.")
        elif separator and any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                f"Put double quotes around text that holds {separator!r}."
            )
        elif any(cells[: len(header)]):
            cells += [""] * (len(header) - len(cells))
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
