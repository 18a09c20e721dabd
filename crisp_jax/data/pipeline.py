"""grain pipelines. A batch is a function of the seed and the step, so a step is a data position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import grain

from crisp_jax.data.buckets import Bucket
from crisp_jax.data.collate import Shape
from crisp_jax.parallel.batches import global_batch, local_rows
from crisp_jax.parallel.runtime import Runtime

T = TypeVar("T")
_ENDLESS = 1 << 40


def steps_per_epoch(buckets: Sequence[Bucket], batch_size: int) -> int:
    return sum(-(-len(bucket.members) // batch_size) for bucket in buckets)


def epoch_batches(
    buckets: Sequence[Bucket], *, batch_size: int, seed: int, multiple: int = 1
) -> grain.MapDataset:
    """Endless epochs, each with every example once, as (examples, shape). None is an empty row.

    A bucket that can't fill one batch gets only the rows that it needs, rounded up to `multiple`.
    """
    shuffled = [grain.MapDataset.source(b.members).shuffle(seed).repeat() for b in buckets]
    starts = [(i, n) for i, b in enumerate(buckets) for n in range(0, len(b.members), batch_size)]
    order = grain.MapDataset.source(starts).shuffle(seed).repeat()

    def batch(step: int, start: tuple[int, int]) -> tuple[list[int | None], Shape]:
        bucket, first = start
        shape, members = buckets[bucket]
        offset = step // len(starts) * len(members)
        places = range(first, first + min(batch_size, -(-len(members) // multiple) * multiple))
        return [shuffled[bucket][offset + n] if n < len(members) else None for n in places], shape

    return order.map_with_index(batch)


def full_batches(examples: Sequence[int], *, batch_size: int, seed: int) -> grain.MapDataset:
    """Endless shuffled (examples,) that run across epochs, and so may exceed the dataset."""
    shuffled = grain.MapDataset.source(examples).shuffle(seed).repeat()
    return grain.MapDataset.range(_ENDLESS).map(
        lambda step: ([shuffled[step * batch_size + row] for row in range(batch_size)],)
    )


def feed(
    batches: grain.MapDataset, collate: Callable[..., T], start: int, runtime: Runtime
) -> Iterator[T]:
    """Global batches from step `start` on. Each host collates its own rows, ahead of the device."""

    def own_rows(step: int) -> tuple[T, int]:
        batch: Any = batches[step]
        chosen, *rest = batch
        return collate([chosen[row] for row in local_rows(len(chosen), runtime)], *rest), len(
            chosen
        )

    ahead = grain.MapDataset.range(start, _ENDLESS).map(own_rows)
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    for local, size in ahead.to_iter_dataset(options):
        yield global_batch(local, size, runtime)
