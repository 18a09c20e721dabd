from collections import Counter

import pytest
from scripted_agents import made_up_norms

from data_gen.records import Norm, Scenario
from data_gen.stages.config import Splits
from data_gen.stages.norms import deduplicate
from data_gen.stages.splits import assign_splits

NORM = "Guests pass dishes with the right hand, and drink soup before the main course at dinner."


def test_duplicates_merge_within_a_culture_and_keep_their_sources():
    norms = [
        Norm(culture="Fiji", text=NORM, sources=["a"]),
        Norm(culture="Fiji", text=NORM.replace("Guests", "Polite guests usually"), sources=["b"]),
        Norm(culture="Fiji", text=NORM.replace("Guests", "POLITE GUESTS, usually"), sources=["c"]),
        Norm(culture="Peru", text=NORM, sources=["d"]),
    ]
    kept, duplicates = deduplicate(norms, 0.8)
    assert [(n.text, n.sources) for n in kept] == [(NORM, ["a", "b", "c"]), (NORM, ["d"])]
    assert duplicates == norms[1:3]


@pytest.mark.parametrize(
    "change",
    [
        ("right", "left"),
        ("pass", "never pass"),
        ("pass", "don’t pass"),
        ("soup before the main course", "the main course before soup"),
    ],
)
def test_opposite_norms_in_nearly_the_same_words_are_both_kept(change):
    norms = [Norm(culture="Fiji", text=text) for text in (NORM, NORM.replace(*change))]
    assert deduplicate(norms, 0.8) == (norms, [])


def test_distinct_norms_with_one_id_get_their_own():
    kept, _ = deduplicate(
        [Norm(id="1", culture="Fiji", text=text) for text in ("Sit.", "Bow.")], 0.8
    )
    assert len({norm.id for norm in kept}) == 2


def split(norms, seed=0, **settings):
    scenarios = [
        Scenario(culture=norm.culture, norm=norm.text, scenario=setting, question="Now?")
        for norm in norms
        for setting in "abc"
    ]
    return assign_splits(norms, scenarios, Splits(**settings), seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_no_norm_or_near_duplicate_in_any_culture_crosses_a_split(seed):
    norms = made_up_norms(100)
    twins = [Norm(culture="Elsewhere", text=f"{norm.text} Indeed.") for norm in norms]
    scenarios = split(norms + twins, seed, validation=0.1, test=0.2)
    assert len({(s.norm.removesuffix(" Indeed."), s.split) for s in scenarios}) == 100
    assert Counter(s.split for s in scenarios) == {"train": 420, "validation": 60, "test": 120}


def test_the_test_set_holds_only_normad_and_follows_the_seed():
    norms = made_up_norms(100)
    for norm in norms[::4]:
        norm.sources = ["normad"]
    first, second = ({s.norm_id for s in split(norms, n) if s.split == "test"} for n in (0, 1))
    assert len(first) == 5
    assert first != second
    assert first | second <= {norm.id for norm in norms[::4]}


@pytest.mark.parametrize(
    ("count", "names"),
    [(1, {"train"}), (2, {"train", "test"}), (3, {"train", "validation", "test"})],
)
def test_a_tiny_dataset_gets_as_many_splits_as_it_can(count, names):
    assert {scenario.split for scenario in split(made_up_norms(count))} == names
