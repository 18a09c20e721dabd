"""grain pipelines. A batch is a function of the seed and the step, so a step is a data position."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import grain

T = TypeVar("T")
_ENDLESS = 1 << 40


def steps_per_epoch(buckets: Sequence[Sequence[int]], batch_size: int) -> int:
    return sum(-(-len(bucket) // batch_size) for bucket in buckets)


def epoch_batches(
    buckets: Sequence[Sequence[int]], *, batch_size: int, seed: int, scenes: Sequence[str] = ()
) -> grain.MapDataset:
    """Endless epochs, each with every example once. A batch comes from one bucket."""
    shuffled = [example_stream(bucket, seed, scenes) for bucket in buckets]
    starts = [(i, n) for i, bucket in enumerate(buckets) for n in range(0, len(bucket), batch_size)]

    def batch(step: int, start: tuple[int, int]) -> list[int]:
        bucket, first = start
        size = len(buckets[bucket])
        offset = step // len(starts) * size
        return [shuffled[bucket][offset + n] for n in range(first, min(first + batch_size, size))]

    return shuffled_stream(starts, seed).map_with_index(batch)


def example_stream(
    places: Sequence[int], seed: int, scenes: Sequence[str] = ()
) -> grain.MapDataset:
    """`shuffled_stream`, in which examples of one scene stay in a row if `scenes` has each one's.

    Within a batch, what those have in common then cancels, and what the culture changes is left.
    """
    if not scenes:
        return shuffled_stream(places, seed)
    by_scene = collections.defaultdict(list)
    for place in places:
        by_scene[scenes[place]].append(place)
    blocks, count = shuffled_stream(list(by_scene.values()), seed), len(by_scene)

    @functools.lru_cache(maxsize=2)
    def epoch(number: int) -> list[int]:
        return [place for i in range(count) for place in blocks[number * count + i]]

    return grain.MapDataset.range(_ENDLESS).map(lambda i: epoch(i // len(places))[i % len(places)])


def shuffled_stream(items: Sequence[T], seed: int) -> grain.MapDataset:
    """Endless epochs, each in another order."""
    return grain.MapDataset.source(items).shuffle(seed).repeat()


def feed(make_batch: Callable[[int], T], start: int) -> Iterator[T]:
    """The batches from step `start` on, each made while the device works on the one before."""
    ahead = grain.MapDataset.range(start, _ENDLESS).map(make_batch)
    return iter(ahead.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))
