"""Preference pairs inside a group: their targets, and how well scores order them."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from crisp_jax.data.culture import scene_of
from crisp_jax.data.examples import Example
from crisp_jax.data.grouping import grouped
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.recipes.items import Item
from crisp_jax.rewards.culture_heads import join_prompts
from crisp_jax.statistics.estimates import clustered_interval
from crisp_jax.statistics.measures import wins
from data_gen.common.progress import shown

PAIR_TARGET_RANKS = {"pairs": 2, "gap": 2}
_MOST_JOINED = 96  # Responses to one prompt that are computed together for several heads.
_log = logging.getLogger(__name__)


def pair_items(
    examples: Sequence[Example], encode: Callable[[list[Example]], list[EncodedGroup]]
) -> tuple[list[Item], dict[str, int]]:
    """Returns the responses that are in a pair as items, and the number of dropped pairs.

    A pair is dropped if a cut has made its two sides identical.

    The targets are `pairs[i, j]`, how often i was preferred to j, and `gap[i, j]`, by how much.
    """
    items, dropped, paired = [], 0, list(map(_paired_responses, examples))
    for example, group in zip(paired, shown(encode(paired), "checking pairs"), strict=True):
        ids = [np.asarray(own).tobytes() for own in group.responses]
        kept = tuple((i, j, gap) for i, j, gap in example.pairs if ids[i] != ids[j])
        dropped += len(example.pairs) - len(kept)
        counts, gaps = np.zeros((2, len(ids), len(ids)), np.float32)
        for i, j, gap in kept:
            counts[i, j] += 1
            gaps[i, j] = gap
        if kept:
            example = example if kept == example.pairs else dataclasses.replace(example, pairs=kept)
            items.append(Item.of(example, group, pairs=counts, gap=gaps))
    if dropped:
        _log.warning("Dropped %d pairs whose sides are identical once cut to fit.", dropped)
    return items, {"dropped_pair_count": dropped}


def _paired_responses(example: Example) -> Example:
    used = sorted({i for pair in example.pairs for i in pair[:2]})
    if len(used) == len(example.responses) and not example.labels:
        return example
    pairs = tuple((used.index(i), used.index(j), gap) for i, j, gap in example.pairs)
    responses = tuple(example.responses[i] for i in used)
    rationales = tuple(example.rationales[i] for i in used if example.rationales)
    return dataclasses.replace(
        example, responses=responses, rationales=rationales, pairs=pairs, labels=()
    )


def by_head(items: Sequence[Item], outputs: int) -> Item:
    """Returns items of one prompt as one, in which each pair counts for its own item's head."""
    (joined,), places = join_prompts([item.group.ids for item in items])
    size = len(joined.responses)
    counts, gaps = np.zeros((2, size, size, outputs), np.float32)
    for item, (_, rows) in zip(items, places, strict=True):
        for i, j in item.group.units:
            counts[rows[i], rows[j], item.head] += item.group.targets["pairs"][i, j]
            gaps[rows[i], rows[j], item.head] = item.group.targets["gap"][i, j]
    return Item.of(items[0].example, joined, pairs=counts, gap=gaps)


def in_scenes(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Yields the items that share a prompt, in as many parts as keeps their pairs' tables small."""
    for same in grouped(items, lambda item: tuple(item.group.prompt)):
        for part in _parts([item.example for item in same]):
            yield same[part]


def count_scenes(examples: Sequence[Example]) -> int:
    """Returns how many parts `in_scenes` would make of the examples, with no tokenizer."""
    return sum(len(_parts(same)) for same in grouped(examples, scene_of))


def _parts(examples: Sequence[Example]) -> list[slice]:
    starts, responses = [0], set[str]()
    for i, example in enumerate(examples):
        responses.update(example.responses)
        if i and len(responses) > _MOST_JOINED:
            starts.append(i)
            responses = set(example.responses)
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(examples)])]


def pair_doubts(figures: Mapping[str, float]) -> list[str]:
    """Returns a sentence if `pair_figures` don't show that a model has learned anything."""
    if not figures or figures["pair_accuracy.low"] > 0.5:
        return []
    return [
        f"Held-out pair accuracy is {figures['pair_accuracy']:.3f}, which is not clearly above "
        "chance. Train for longer, check the labels, or hold out more prompts."
    ]


def pair_figures(items: Sequence[Item], scores: Sequence[np.ndarray]) -> dict[str, float]:
    """Returns pair accuracy with its interval, by culture and by score gap. A tie counts half."""
    right, longer, clusters = [], [], []
    parts = collections.defaultdict(list)
    for (example, *_), values in zip(items, scores, strict=True):
        for i, j, gap in example.pairs:
            right.append(wins(values[i], values[j]))
            longer.append(wins(len(example.responses[i]), len(example.responses[j])))
            clusters.append(example.cluster)
            for kind, part in (("culture", example.culture), ("gap", gap)):
                if part:
                    parts[f"pair_accuracy.{kind}.{part}"].append(right[-1])
    low, high = clustered_interval(right, clusters)
    return {
        "pair_accuracy": float(np.mean(right)),
        "pair_accuracy.low": low,
        "pair_accuracy.high": high,
        "length_baseline": float(np.mean(longer)),
        "pair_count": len(right),
    } | {key: float(np.mean(values)) for key, values in sorted(parts.items())}
