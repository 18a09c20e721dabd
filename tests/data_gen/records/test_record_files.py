import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_gen.common.errors import InputError
from data_gen.records import (
    GroundingExample,
    Norm,
    PreferencePair,
    Scenario,
    ScoredResponse,
    ScoredScenario,
    dataset_path,
    find_records,
    read_records,
    select_pairs,
    write_records,
)

SCENARIO = {"culture": "Fiji", "norm": "Sit low.", "scenario": "A hall.", "question": "What now?"}
SCORED = {**SCENARIO, "responses": [{"text": "Sit.", "score": 5}, {"text": "Stand.", "score": 1}]}
USER = {"role": "user", "content": "The sky is"}
BLUE, BLACK = ({"role": "assistant", "content": text} for text in ("blue.", "black."))


def saved(folder, *rows, name="data.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def test_records_survive_writing_and_reading(tmp_path):
    records = [ScoredScenario(**SCORED, split="test", chronotope="At dusk")]
    write_records(tmp_path / "scored.jsonl", records)
    assert read_records(tmp_path, ScoredScenario) == records
    assert records[0].prompt == "A hall.\n\nWhat now?"


def test_one_norm_has_one_id_in_every_kind():
    example = GroundingExample(**SCENARIO, rationale="Because.", grounded="Ungrounded")
    norm = Norm(culture="Fiji", text="Sit low.")
    assert Scenario(**SCENARIO).norm_id == example.norm_id == norm.id
    assert norm.id != Norm(culture="Peru", text="Sit low.").id
    assert example.grounded is False


def test_one_file_has_one_spelling_of_a_culture(tmp_path):
    rows = [{**SCENARIO, "culture": name} for name in ("Perú", " PERU\u0301", "perú.")]
    assert (
        len({(s.culture, s.norm_id) for s in read_records(saved(tmp_path, *rows), Scenario)}) == 1
    )


def test_a_spreadsheet_reads_like_json(tmp_path):
    (tmp_path / "a.csv").write_text(
        "ID,Culture,NORM,Scenario,Question,Split,Chronotope,Responses\n,Fiji,Sit low.,A hall.,"
        'What now?,Dev.,,"[{""Text"":""Sit."",""Score"":5},{""text"":""Stand."",""score"":1}]"'
    )
    wanted = ScoredScenario(**SCORED, split="validation")
    assert read_records(tmp_path / "a.csv", ScoredScenario) == [wanted]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**SCORED, "responses": [{"text": "a", "score": 6}]}, "responses.0.score is 6"),
        ({**SCORED, "question": " "}, "question is empty"),
        ({**SCORED, "version": 2}, "version is 2.*Upgrade"),
        (SCENARIO, "no field 'responses'. Found: culture, norm.*Wanted: culture"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, row, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 2: {message}"):
        read_records(saved(tmp_path, SCORED, row), ScoredScenario)


def test_missing_and_empty_data_are_refused(tmp_path):
    with pytest.raises(InputError, match="no data at"):
        dataset_path(str(tmp_path / "nothing"))
    with pytest.raises(InputError, match="has no norms.jsonl"):
        read_records(tmp_path, Norm)
    with pytest.raises(InputError, match="has no rows"):
        read_records(saved(tmp_path), Norm)
    with pytest.raises(InputError, match="no kind of record has the fields a, b"):
        find_records(saved(tmp_path, {"a": 1, "b": 2}), Norm)


def test_a_file_is_found_only_as_its_own_kind(tmp_path):
    file = saved(tmp_path, SCORED, name="scored.jsonl")
    for path in (file, tmp_path):
        assert find_records(path, ScoredScenario) == find_records(path, Scenario) == file
        assert find_records(path, Norm) is find_records(path, PreferencePair) is None


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def failing():
        yield Scenario(**SCENARIO)
        raise KeyboardInterrupt

    file = saved(tmp_path, SCORED)
    before = file.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_records(file, failing())
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"prompt": [USER], "chosen": [BLUE], "rejected": [BLACK]},
        {"chosen": [USER, BLUE], "rejected": [USER, BLACK]},
        {"prompt": "The sky is", "chosen": [USER, BLUE], "rejected": [USER, BLACK]},
        {"prompt": [USER], "chosen": [USER, BLUE], "rejected": [USER, BLACK]},
    ],
)
def test_every_trl_layout_gives_the_same_pair(tmp_path, row):
    (pair,) = read_records(saved(tmp_path, row), PreferencePair)
    assert (pair.messages, pair.chosen_text, pair.rejected_text) == ([USER], "blue.", "black.")


def test_a_reply_that_looks_like_json_stays_text(tmp_path):
    row = {"prompt": "List two.", "chosen": "[1, 2]", "rejected": '{"role": "cook"}'}
    (pair,) = read_records(saved(tmp_path, row), PreferencePair)
    assert (pair.chosen_text, pair.rejected_text) == (row["chosen"], row["rejected"])


def test_a_pair_without_a_shared_prompt_is_refused(tmp_path):
    with pytest.raises(InputError, match="no prompt"):
        read_records(saved(tmp_path, {"chosen": "Yes.", "rejected": "No."}), PreferencePair)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), max_size=14), st.integers(1, 12), st.integers())
def test_pairs_are_ordered_capped_and_balanced_over_gaps(scores, cap, seed):
    pairs = select_pairs(scores, max_pairs=cap, seed=seed)
    possible = Counter(a - b for a in scores for b in scores if a > b)
    kept = Counter(scores[better] - scores[worse] for better, worse in pairs)
    assert len(set(pairs)) == len(pairs) == min(cap, possible.total())
    assert set(kept) <= set(possible)
    assert all(kept[gap] >= min(possible[gap], max(kept.values()) - 1) for gap in possible)
    assert pairs == select_pairs(scores, max_pairs=cap, seed=seed)


def test_the_seed_chooses_the_pairs():
    assert len({tuple(select_pairs([1, 2, 3, 4, 5], max_pairs=3, seed=s)) for s in "abcde"}) > 1


@pytest.mark.parametrize(("cell", "score"), [("４", 4), ("4,0", 4), ("4E+00", 4), ("4,000", None)])
def test_a_whole_number_is_read_however_a_sheet_spells_it(tmp_path, cell, score):
    (file := tmp_path / "scores.csv").write_text(f"text;score\nBow.;{cell}\n")
    if score:
        assert read_records(file, ScoredResponse)[0].score == score
    else:
        with pytest.raises(InputError, match="line 2: score is '4,000'"):
            read_records(file, ScoredResponse)


def test_a_fault_in_a_row_of_several_lines_names_its_own_line(tmp_path):
    (file := tmp_path / "scores.json").write_text('\n{\n "text": "Bow."\n "score": 4\n}')
    with pytest.raises(InputError, match="line 2: not valid JSON .* at line 4, column 2"):
        read_records(file, ScoredResponse)
