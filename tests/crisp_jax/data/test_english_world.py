import collections
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crisp_jax import Example, InputError, with_culture
from crisp_jax.data import planted
from crisp_jax.data.culture import scene_of, with_cultures
from crisp_jax.data.pipeline import plan_epochs
from crisp_jax.data.planted_english import _PEOPLE, english_records

CULTURES = planted.CULTURES[:3]


@pytest.fixture(scope="module", params=[0, 1, 2])
def world(request):
    return english_records(request.param, CULTURES, 2, 100)


def test_no_sentence_of_a_held_out_scenario_is_in_another_split(world):
    splits = collections.defaultdict(set)
    for row in world.scored:
        for sentence in (re.sub("|".join(_PEOPLE), "", row.scenario), row.question):
            splits[sentence].add(row.split)
    assert all(len(own) == 1 for own in splits.values())
    assert sum(row.split == "test" for row in world.scored) >= 100


def test_only_the_cultures_field_tells_the_right_action(world):
    norms = collections.defaultdict(set)
    for row in world.scored:
        norms[row.prompt].add(row.norm)
        assert all(planted.follows_norm(row.norm, r.text) == (r.score == 5) for r in row.responses)
    assert all(len(own) == 3 for own in norms.values())
    assert not any(culture in " ".join(norms) for culture in CULTURES)
    for row in world.scored[:30]:
        shown = [d for d in world.demonstrations if d.prompt == row.prompt]
        assert len({d.culture for d in shown}) == 1
        for texts in ([d.response for d in shown], [d.rationale for d in shown]):
            assert 3 * sum(planted.follows_norm(row.norm, text) for text in texts) == len(shown)


def test_the_culture_is_told_once_and_in_the_last_turn():
    once = with_culture("What now?", "Varn")
    assert with_culture(once, "Varn") == once == "Culture: Varn\n\nWhat now?"
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What now?"}]
    assert [turn["content"] for turn in with_culture(turns, "Varn")] == ["Be brief.", once]
    assert scene_of(Example(once, "0", "train", culture="Varn")) == "What now?"
    with pytest.raises(InputError, match="--config.rm.reads_culture=False"):
        with_cultures([Example("What now?", "0", "train")], True, "rm")


@given(st.integers(0, 99), st.integers(2, 9))
def test_a_scenes_cultures_share_a_batch_and_an_epoch_has_each_once(seed, count):
    scenes = [str(i % count) for i in range(3 * count)]
    epochs = plan_epochs(scenes, batch_size=3, seed=seed, scenes=scenes)
    for epoch in range(2):
        own = [epochs.batch(epoch * count + step) for step in range(count)]
        assert sorted(i for batch in own for i in batch) == list(range(3 * count))
        assert all(len({scenes[i] for i in batch}) == 1 for batch in own)
