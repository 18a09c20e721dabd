"""Splits by norm, so that neither a norm nor a near-duplicate of it is on two sides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from data_gen.common import similarity
from data_gen.records import Norm, Scenario, content_id
from data_gen.stages.config import Splits

SplitName = Literal["train", "validation", "test"]


def assign_splits(
    norms: Sequence[Norm], scenarios: Sequence[Scenario], splits: Splits, *, seed: int
) -> list[Scenario]:
    """The scenarios with their splits. Each share is met as nearly as whole groups allow."""
    sizes = Counter(scenario.norm_id for scenario in scenarios)
    norms = [norm for norm in norms if sizes[norm.id]]
    testable = {norm.id for norm in norms if splits.test_source in norm.sources} or set(sizes)
    groups = sorted(
        _similar_groups(norms, splits.similarity), key=lambda ids: content_id(str(seed), min(ids))
    )
    split_of: dict[str, SplitName] = {}
    shares: dict[SplitName, float] = {"test": splits.test, "validation": splits.validation}
    for name, share in shares.items():
        room = share * len(scenarios)
        free = [ids for ids in groups if ids[0] not in split_of]
        allowed = [ids for ids in free if name != "test" or testable.issuperset(ids)]
        chosen = []
        for ids in allowed:
            if (size := sum(sizes[norm_id] for norm_id in ids)) < 2 * room:
                chosen.append(ids)
                room -= size
        if share and not chosen:  # A tiny dataset still gets every split.
            chosen = sorted(allowed, key=len)[:1]
        for ids in chosen[: len(free) - 1]:  # And always some training data.
            split_of.update(dict.fromkeys(ids, name))
    return [s.model_copy(update={"split": split_of.get(s.norm_id, "train")}) for s in scenarios]


def _similar_groups(norms: Sequence[Norm], threshold: float) -> list[list[str]]:
    """The ids of norms joined by a chain of similar ones, whatever their cultures."""
    parent = list(range(len(norms)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    for first, second in similarity.similar_pairs([norm.text for norm in norms], threshold):
        parent[root(second)] = root(first)
    groups = defaultdict(list)
    for index, norm in enumerate(norms):
        groups[root(index)].append(norm.id)
    return list(groups.values())
