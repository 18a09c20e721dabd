"""A reward model with a head for each culture, against transformers on plain sequences."""

import contextlib
import json
import runpy

import jax
import numpy as np
import optax
import pytest
import tiny
import torch
from grpo_kit import POLICY
from hypothesis import given
from hypothesis import strategies as st
from served import post, served
from small_runs import small_config

import crisp_jax
from crisp_jax import Example, InputError, Sampler, Scorer, Trainer, load_model, with_culture
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.recipes.items import Item
from crisp_jax.recipes.pairs import by_head, count_scenes, in_scenes
from crisp_jax.rewards.culture_heads import join_prompts, with_named_heads
from crisp_jax.serving.scoring import ScoreService
from crisp_jax.workflows import runs
from crisp_jax.workflows.planning.schedule import schedules_of
from crisp_jax.workflows.settings import Settings

LIKED = {"Brume": "Bow.", "Japan": "Wait.", "Varn": "Eat."}
PAIRS = [
    {"prompt": f"What now {i}?", "culture": culture, "chosen": liked, "rejected": other}
    | {"split": "validation" if i < 3 else "train"}
    for i in range(11)
    for culture, liked in LIKED.items()
    for other in LIKED.values()
    if other != liked
]


def config_for(models, folder, *more, rows=PAIRS):
    flags = f"data.path={crisp_jax.from_rows(rows, folder)}", "stages=rm,calibrate"
    flags += "rm.culture_heads=True", "rm.chat_template=typical", "rm.batch_size=2", "rm.steps=0"
    return small_config(models, *flags, "rm.epochs=10", "rm.learning_rate=3e-3", *more)


@pytest.fixture(scope="module", autouse=True)
def on_one_device(runtime):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "make_runtime", lambda shared: runtime)
        yield


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    results = crisp_jax.run_pipeline(config_for(models, folder), folder / "run")
    assert results["rm.pair_accuracy"] == 1
    return folder / "run" / "rm"


def torchs_score(folder, culture, question, answer):
    model, tokenizer = tiny.torch_model(folder, 4), ModelFolder(folder).chat.tokenizer
    ids = tokenizer.encode(f"{question} {answer} is typical in", add_special_tokens=False)
    outputs = model(torch.tensor([ids])).logits[0].tolist()
    return outputs[0] + (outputs[model.config.label2id[culture]] if culture in LIKED else 0)


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4), max_size=4)), max_size=6))
def test_joined_groups_hold_every_exchange_once(drawn):
    groups = [EncodedGroup([prompt], [[i] for i in own]) for prompt, own in drawn]
    joined, places = join_prompts(groups)
    for group, (i, rows) in zip(groups, places, strict=True):
        assert group == EncodedGroup(joined[i].prompt, [joined[i].responses[row] for row in rows])
    distinct = {(prompt, i) for prompt, own in drawn for i in own}
    assert sum(len(group.responses) for group in joined) == len(distinct)


def item_of(head, responses, pairs):
    counts = np.zeros((len(responses),) * 2, np.float32)
    np.add.at(counts, tuple(zip(*pairs, strict=True)), 1)
    example = Example("", "", responses=tuple(map(str, responses)))
    ids = EncodedGroup([5, 6, 7], responses)
    return Item.of(example, ids, pairs=counts, gap=2 * (counts > 0))._replace(head=head)


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
def test_the_loss_and_gradient_are_torchs_on_one_pair_at_a_time(models, mesh):
    a, b, c = [8, 9], [10], [11, 12, 13]
    items = [item_of(1, [a, b], [(0, 1), (0, 1)]), item_of(3, [b, c, a], [(0, 2), (1, 0)])]
    items.append(item_of(0, [c, a], [(0, 1)]))
    path = models(labels=4)
    trainer = Trainer(load_model(path, runtime=tiny.runtime(*mesh)), optax.sgd(1.0))
    before = jax.device_get(trainer.model.params)
    metrics = trainer.step(crisp_jax.bradley_terry_loss, [by_head(items, 4).group], margin=0.1)
    theirs = tiny.torch_model(path, 4)

    def score(head, response):
        outputs = theirs(torch.tensor([[5, 6, 7, *response]])).logits[0]
        return outputs[0] + outputs[head] * bool(head)

    pairs = [(1, a, b), (1, a, b), (3, b, a), (3, c, b), (0, c, a)]
    gaps = torch.stack([score(head, x) - score(head, y) - 0.2 for head, x, y in pairs])
    expected = -torch.nn.functional.logsigmoid(gaps).mean()
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-4)
    grads = jax.tree.map(np.subtract, before, jax.device_get(trainer.model.params))
    tiny.assert_same_gradients(grads, theirs)


def test_a_prompt_with_very_many_responses_is_joined_in_parts():
    items = [item_of(1, [[i], [i + 1]], [(0, 1)]) for i in range(0, 300, 2)]
    parts = list(in_scenes(items))
    assert [len(part) for part in parts] == [48, 48, 48, 6]
    assert count_scenes([item.example for item in items]) == 4


def test_a_plan_counts_a_question_once_for_all_its_cultures(models, tmp_path):
    config = config_for(models, tmp_path, "rm.steps=0", "rm.epochs=2", "rm.batch_size=1")
    questions = {row["prompt"] for row in PAIRS if row["split"] == "train"}
    assert schedules_of(Settings(config))["rm"].steps == 2 * len(questions)


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_head_starts_as_the_language_models_logit_for_its_name(models, runtime, tied):
    path, names = models(tie_word_embeddings=tied), list(LIKED)
    model = with_named_heads(load_model(path, labels=4, runtime=runtime), names)
    logits = tiny.torch_model(path)(torch.tensor([[5, 6, 7]])).logits[0, -1].detach()
    own = [model.tokenizer.encode(f" {name}", add_special_tokens=False) for name in names]
    named = np.array([logits[ids].mean() for ids in own])
    expected = [0, *0.3 * (named - named.mean())]
    np.testing.assert_allclose(model(np.array([[5, 6, 7]]))[0, -1], expected, atol=1e-4)


def test_every_way_of_scoring_asks_the_cultures_own_head(
    trained, runtime, tmp_path, warnings_logged
):
    asked = {"Varn": "Varn", "japanese": "Japan", "Atlantis": ""}
    expected = [torchs_score(trained, head, "Tea?", "Eat.") for head in asked.values()]
    assert len(set(np.round(expected, 2))) == 3
    scorer = Scorer(trained, runtime)
    found = scorer.score([(with_culture("Tea?", culture), ["Eat."]) for culture in asked])
    np.testing.assert_allclose(np.ravel(found), expected, atol=1e-4)

    turns = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Eat."}]
    service = ScoreService(ModelFolder(trained), runtime, context=256)
    with contextlib.closing(service), served(service) as address:
        replies = [post(f"{address}/classify", {"messages": turns, "culture": c}) for c in asked]
        assert "head for each" in post(f"{address}/classify", {"input": "Tea?"}).text
    np.testing.assert_allclose([r.json()["data"][0]["score"] for r in replies], expected, atol=1e-4)
    assert sum("Atlantis" in message for message in warnings_logged) == 2

    crisp_jax.export_model(trained, tmp_path)
    assert "a head for each culture" in (tmp_path / "README.md").read_text()
    reward = runpy.run_path(str(tmp_path / "crisp_reward.py"))["CrispReward"]()
    with pytest.warns(UserWarning, match="No head is named Atlantis"):
        found = reward.scores(["Tea?"] * 3, ["Eat."] * 3, ["varn", "Japan", "Atlantis"])
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_rollout_is_scored_by_each_prompts_own_head(trained, models, runtime):
    sampler = Sampler(load_model(models(**POLICY), trainable=False, runtime=runtime), max_tokens=6)
    rollout = sampler.sample([Example("Tea?", "", culture=name) for name in LIKED], n=8)
    scorer = Scorer(trained, runtime)
    for retokenise in (False, True):
        scores = scorer.score_rollout(rollout, retokenise=retokenise)
        for culture, outputs, raw in zip(LIKED, rollout.outputs(), scores.raw, strict=True):
            i = next(i for i, own in enumerate(outputs) if own.valid and own.answer.isascii())
            expected = torchs_score(trained, culture, "Tea?", outputs[i].answer)
            assert raw[i] == pytest.approx(expected, abs=1e-4)


def test_heads_that_could_not_be_trained_are_refused(trained, models, tmp_path):
    with pytest.raises(InputError, match="culture_heads needs the culture"):
        crisp_jax.run_pipeline(config_for(models, tmp_path, "rm.reads_culture=False"), tmp_path)
    alone = [row for row in PAIRS if row["culture"] == "Varn"]
    with pytest.raises(InputError, match="two cultures or more.*has 1"):
        crisp_jax.run_pipeline(config_for(models, tmp_path, rows=alone), tmp_path / "alone")
    others = json.loads(json.dumps(PAIRS).replace("Brume", "Tessk"))
    config = config_for(models, tmp_path, f"rm.model={trained}", rows=others)
    with pytest.raises(InputError, match="heads for other cultures"):
        crisp_jax.run_pipeline(config, tmp_path / "others")
