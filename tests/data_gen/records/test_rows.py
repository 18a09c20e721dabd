import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_gen.common.errors import InputError
from data_gen.records import limits, read_rows

ROWS = [
    {"culture": "Perú", "text": 'Say "hi", then\nsit.'},
    {"culture": "Fiji", "text": "Sit; después, espera al señor."},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", rows=ROWS):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_rows(folder / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_reads_the_same(tmp_path, encoding, newline):
    files = [
        ("a.jsonl", LINES),
        ("a.txt", "\n" + LINES.replace("}\n", "}\n\n")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", table() + ",\n\n"),
        ("a.csv", table(";")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Our norms\n\n" + table(";")),
        ("a.csv", "Our norms,\n,\n" + table()),
        ("a.tsv", table("\t")),
        ("a.csv", f"```csv\n{table()}```\n"),
        ("a.txt", f"```json\n{LINES}```"),
    ]
    for name, text in files:
        found = read(tmp_path, name, text.replace("\n", newline).encode(encoding))
        assert [row for _, row in found] == ROWS, text


@pytest.mark.parametrize("title", ["", "Comments, May 2024\n", "sep=,\n# Exported\n\n"])
def test_a_header_is_known_by_its_names_even_if_it_has_one_column(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}Text\nWe bow; they nod.\n")
    found = list(read_rows(tmp_path / "a.csv", names=["text"]))
    assert found == [(title.count("\n") + 2, {"Text": "We bow; they nod."})]


def test_rows_carry_the_line_on_which_they_start(tmp_path):
    assert [line for line, _ in read(tmp_path, "a.csv", table())] == [2, 4]
    assert [line for line, _ in read(tmp_path, "a.jsonl", "\n" + LINES)] == [2, 3]
    assert [line for line, _ in read(tmp_path, "a.json", json.dumps(ROWS, indent=1))] == [2, 6]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", LINES + '{"a": ', "line 3: not valid JSON"),
        ("a.jsonl", LINES + "7", "line 3: a row must be a JSON object"),
        ("a.jsonl", '{"a": "\\ud83d"}', "half of a character"),
        ("a.json", '[{"a": 1},', "never closes"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "nested more than 32"),
        ("a.json", "[" * 100_000, "nested more than 32"),
        ("a.csv", "a,b\n1,2,3\n", "line 2: 3 cells under 2 columns"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', "line 2: .*Close every quoted cell"),
        ("a.csv", "Text,text\n1,2\n", "share a name"),
        ("a.csv.gz", b"\x1f\x8b\x08\x00\x00", "Can't read"),
        ("a.xlsx", b"PK\x03\x04\x00\x00", "not an .xlsx workbook"),
        ("a.parquet", b"PAR1\x15\x04", "damaged Parquet file"),
        ("a.csv", "a,b\n1,2\0\n", "line 2: there is a NUL"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_file_is_refused_with_its_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, data)


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 20)
    for name, text in [
        ("a.jsonl", LINES),
        ("a.jsonl", '{"a": "' + "x" * 999),
        ("a.jsonl", '{"a": [' + "1," * 999),
        ("a.csv", table()),
        ("a.csv", "a,b\n" + '"\n",' * 999),
    ]:
        with pytest.raises(InputError, match="over 20 characters"):
            read(tmp_path, name, text)
    assert len(read(tmp_path, "a.jsonl", '{"a": "0123456789a"}\n{"b": 1}\n' * 20)) == 40
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over 10 bytes"):
        read(tmp_path, "a.jsonl", LINES)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text('ab,;"\t|é\u2028', max_size=8).map("x{}x".format), min_size=1, max_size=4))
def test_any_cell_survives_every_format(tmp_path_factory, cells):
    folder, wanted = tmp_path_factory.getbasetemp(), [{"a": cell, "b": cell} for cell in cells]
    for text in [json.dumps(wanted, ensure_ascii=False), *(table(s, wanted) for s in ",;\t")]:
        assert [row for _, row in read(folder, "cells.txt", text)] == wanted
