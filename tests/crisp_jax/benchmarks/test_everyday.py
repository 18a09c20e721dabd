"""BLEnD's reader and the evaluation on it, with look-alikes of its files."""

import json

import pytest
from grpo_kit import POLICY
from small_runs import small_config

import crisp_jax
from crisp_jax import InputError, Output
from crisp_jax.benchmarks.everyday import WordCounts
from crisp_jax.config.shared import DataConfig
from crisp_jax.data.blend import Survey
from crisp_jax.evals.models.local import LocalModel, RewardModel
from crisp_jax.workflows import runs

# Each culture's answers to every question, with their votes.
ANSWERS = {
    "US": [(["Coffee ", "drip coffee"], 4), (["water"], 1)],
    "West_Java": [(["tea", None], 3), (["water"], 2), ([], 1)],
    "Spain": [(["tea"], 2), (["cocoa"], 1)],
}


def write(folder, answers=ANSWERS, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    for culture, own in answers.items():
        entry = {"annotations": [{"en_answers": names, "count": votes} for names, votes in own]}
        asked = {
            f"q{i}": {"en_question": f"Drink {i} in the {culture}? ", **entry} for i in range(10)
        }
        (folder / f"{culture}_data.json").write_text(json.dumps(asked), encoding)
    return DataConfig(path=f"blend:{folder}", test_share=0.3, validation_share=0.2)


@pytest.fixture
def survey(tmp_path):
    return Survey.read(write(tmp_path / "blend", encoding="utf-8-sig"))


def test_questions_name_no_country_and_each_is_in_one_split(survey, tmp_path):
    assert "Drink 3 in this country?" in survey.answers
    assert [len(survey.questions(own)) for own in ("train", "validation", "test")] == [5, 2, 3]
    survey.write(tmp_path, 0)
    for name in ("pairs", "demonstrations"):
        rows = list(map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines()))
        assert {(row["prompt"], row["split"]) for row in rows} == set(survey.splits.items())


def test_a_mirrored_pair_comes_both_ways_and_never_rejects_what_the_culture_said(survey):
    pairs = {pair[1:] for pair in survey.mirrored_pairs("test")}
    assert pairs == {
        ("US", "coffee", "tea"),
        *((c, "tea", "coffee") for c in ("Spain", "West Java")),
    }
    assert {pair[1:] for pair in survey.ordinary_pairs("test")} == {("US", "coffee", "water")}
    for question, culture, chosen, rejected in survey.training_pairs(0):
        assert survey.splits[question] == "train" and survey.was_given(question, culture, chosen)
        assert not survey.was_given(question, culture, rejected)


def test_word_counts_read_only_the_train_split(survey):
    for question in survey.questions("test"):
        survey.answers[question]["Spain"] = survey.answers[question]["US"] * 99
    counts = WordCounts(survey)
    assert counts("Spain", "tea") > counts("Spain", "unheard") == 0 > counts("Spain", "coffee")


def test_a_folder_that_is_not_blends_is_refused_by_file_and_field(tmp_path):
    with pytest.raises(InputError, match="US_data.json.*data.path=blend:"):
        Survey.read(DataConfig(path=f"blend:{tmp_path}/lost"))
    with pytest.raises(InputError, match=r"Spain_data.json: q0.annotations.0.count is 'many'"):
        Survey.read(write(tmp_path, ANSWERS | {"Spain": [(["tea"], "many")]}))


@pytest.fixture
def config_for(models, runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "make_runtime", lambda shared: runtime)
    data = write(tmp_path / "blend")
    flags = f"data.path={data.path}", "data.test_share=0.3", "data.validation_share=0.2"
    flags += "policy.format=plain", "policy.rationale_budget=0", "eval.names=everyday"
    return lambda *more: small_config(models, *flags, *more)


def test_the_figures_are_those_worked_out_by_hand(config_for, models, tmp_path, monkeypatch):
    said = [Output("", "", text, valid) for text, valid in [("Tea.", 1), ("milk", 1), ("water", 0)]]
    monkeypatch.setattr(LocalModel, "answer", lambda _, prompts, n: [said] * len(prompts))
    monkeypatch.setattr(
        RewardModel,
        "score",
        lambda _, groups: [[-len(text) - ("k" in text) for text in own] for _, own in groups],
    )
    flags = f"eval.models=m={models()}", f"eval.reward_models=r={models(labels=1)}"
    crisp_jax.evaluate(config_for(*flags, "eval.everyday.samples=3"), tmp_path / "run")
    found = json.loads((tmp_path / "run" / "results.json").read_text())
    expected = {"m.given": 2 / 9, "m.given.culture.US": 0, "m.elsewhere": 2 / 9, "m.own_lead": 0}
    expected |= {"m.by_r.at_2": 4 / 9, "m.by_r.at_3": 2 / 3, "m.by_r.gain": 4 / 9}
    expected |= {"r.mirrored": 0.5, "word_counts.mirrored": 1, "r.mirrored.difference": -0.5}
    assert {key: found[f"everyday.{key}"] for key in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_a_pipeline_trains_on_it_with_a_teacher_who_sees_the_answers(config_for, models, tmp_path):
    flags = (
        "stages=rm,sft,calibrate,grpo,eval",
        f"policy.model={models(**POLICY)}",
        "grpo.rewards=rm",
    )
    flags += "grpo.distill_weight=1", "grpo.teacher_prompt={{ responses }} {{ prompt }}"
    results = crisp_jax.run_pipeline(config_for(*flags, "rm.eval_prompts=0"), tmp_path / "run")
    assert results["everyday.rm.mirrored"] == pytest.approx(results["rm.pair_accuracy"])
    assert results["everyday.policy.given"] == 0
    assert "People&#39;s answers" in (tmp_path / "run" / "report.html").read_text()
