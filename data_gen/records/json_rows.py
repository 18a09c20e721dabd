"""JSON objects that follow one another: in a list or not, on one line each or on several."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from etils import epath

from data_gen.common.errors import InputError
from data_gen.records import limits

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files leaves byte order marks between rows.
_HALF = re.compile(r"[\ud800-\udfff]")


def json_rows(path: epath.Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object that has a field, with the line on which it starts."""
    position = _skip_space(text, 0)
    in_list = text.startswith("[", position)
    position, counted, line = position + in_list, 0, 1
    window, offset = "", -limits.MAX_ROW_CHARACTERS - 1
    while (position := _skip_space(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_list and text[position] == "]":
            in_list, position = False, position + 1
            continue
        if position - offset > limits.MAX_ROW_CHARACTERS:
            # The decoder sees only this much, so an endless row is refused without being parsed.
            window, offset = text[position : position + 3 * limits.MAX_ROW_CHARACTERS], position
        try:
            row, end = _row(window, position - offset)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, {_explain(error, position - offset, line)}") from error
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from error
        if row:
            yield line, row
        position = _skip_space(text, offset + end)
        position += text.startswith(",", position)
    if in_list:
        raise InputError(f"{path}, line {line}: the list never closes. Is the file cut off?")


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _row(text: str, start: int) -> tuple[dict[str, Any], int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        _check_length((len(text) if error.msg.startswith("Unterminated") else error.pos) - start)
        raise
    _check_length(end - start)
    if not isinstance(row, dict):
        raise ValueError('a row must be a JSON object, such as {"text": "..."}')
    return _cleaned(row, depth=1), end


def _explain(error: json.JSONDecodeError, start: int, line: int) -> str:
    """Names the line on which the row starts, and the fault's own if the row has several."""
    below = error.doc.count("\n", start, error.pos)
    place = f"line {line + below}, column {error.colno}" if below else f"column {error.colno}"
    return (
        f"line {line}: not valid JSON ({error.msg.removesuffix(' at')} at {place}). "
        "Check the quotes, commas and brackets up to there."
    )


def _cleaned(value: Any, depth: int) -> Any:
    """A value with its text in NFC. Done before parsing, that could join an accent to a \\n."""
    if isinstance(value, str):
        if not value.isascii() and _HALF.search(value):
            raise ValueError("a \\u escape is half of a character. Remove it")
        return unicodedata.normalize("NFC", value)
    if not isinstance(value, dict | list):
        return value
    if depth > limits.MAX_NESTING:
        raise _too_deep()
    if isinstance(value, list):
        return [_cleaned(item, depth + 1) for item in value]
    return {_cleaned(key, depth): _cleaned(item, depth + 1) for key, item in value.items()}


def _too_deep() -> ValueError:
    return ValueError(f"nested more than {limits.MAX_NESTING} deep. Flatten the row")


def _check_length(length: int) -> None:
    if length > limits.MAX_ROW_CHARACTERS:
        raise ValueError(f"the row is over {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it")
