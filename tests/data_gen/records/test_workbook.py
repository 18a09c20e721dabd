import datetime

import openpyxl
import pytest

from data_gen import InputError
from data_gen.records import Norm, limits, read_records, read_rows
from data_gen.stages.sources import read_sources

NORMS = [["Our norms", "2024"], [], ["Culture", "Text"], ["日本", "Bow, then\nsit.", None, "check"]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_the_sheet_with_the_columns_is_read_from_its_header_on(tmp_path):
    path = workbook(tmp_path / "mine.xlsx", Notes=[["Ask", "Mai"], ["a", "b"]], Norms=NORMS)
    assert read_records(path, Norm) == [Norm(culture="日本", text="Bow, then\nsit.")]
    (tmp_path / "~$mine.xlsx").write_bytes(b"Excel's lock")
    assert [norm.sources for norm in read_sources(tmp_path)] == [["mine"]]


def test_cells_become_text_and_a_formula_is_not_run(tmp_path):
    cells = [3.0, 0.5, True, datetime.datetime(2021, 5, 17), "=1+1"]
    ((line, row),) = read_rows(workbook(tmp_path / "a.xlsx", Data=[list("abcde"), [], cells]))
    assert (line, *row.values()) == (3, "3", "0.5", "True", "2021-05-17 00:00:00", "")


def test_no_sheet_is_passed_over_in_silence(tmp_path, warnings_logged):
    wider = [["culture", "norm", "source"], ["Ghana", "Greet first.", "notes"]]
    sheets = {"Africa": wider, "Asia": NORMS, "Notes": [["Ask", "Mai"]]}
    found = read_sources(workbook(tmp_path / "a.xlsx", **sheets))
    assert [norm.culture for norm in found] == ["Ghana", "日本"]
    assert "left out the sheets ['Notes']" in warnings_logged[0]
    with pytest.raises(InputError, match="line 5 of the sheet Asia: .* is empty"):
        read_sources(workbook(tmp_path / "a.xlsx", Africa=wider, Asia=[*NORMS, ["Peru"]]))
    (tmp_path / "a.xlsx").unlink()
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1")
    with pytest.raises(InputError, match="old.xls is an .xls workbook"):
        read_sources(tmp_path)


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", Data=[["a" * 30_000]])
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 30_000)
    with pytest.raises(InputError, match="unpacks to over 30,000 bytes"):
        list(read_rows(path))
