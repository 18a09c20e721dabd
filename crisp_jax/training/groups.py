"""Fixed training data: a prompt, its responses, and their targets."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crisp_jax.data.microbatches import Unit
from crisp_jax.data.packing import Layout, Load, pieces_of
from crisp_jax.models.chat import EncodedGroup


@dataclasses.dataclass(frozen=True)
class Group:
    """A prompt and its responses, as token ids. The prompt is computed once for all of them.

    Attributes:
        prompt: the ids that each response follows.
        responses: G lists of ids.
        targets: arrays by name, which a loss finds in `Microbatch.targets`. One of shape [G] has a
            value for each response, and one of shape [G, G] a value for each ordered pair.
            `pairs[i, j]` says how often response i was preferred to response j. With that target,
            only the responses that are in a pair are computed. For a model with H heads, the
            targets of pairs are [G, G, H].
    """

    prompt: list[int]
    responses: list[list[int]]
    targets: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        G = len(self.responses)
        targets = {name: np.asarray(values) for name, values in self.targets.items()}
        shapes = [(G,), (G, G, *self.heads)] if "pairs" in targets else [(G,)]
        for name, values in targets.items():
            if values.shape not in (shapes[1:] if name == "pairs" else shapes):
                raise ValueError(
                    f"The target {name!r} has the shape {values.shape}, and its group has {G} "
                    'responses. Give [G] values; or [G, G] for "pairs" and targets beside it.'
                )
        object.__setattr__(self, "targets", targets)

    @property
    def ids(self) -> EncodedGroup:
        return EncodedGroup(self.prompt, self.responses)

    @property
    def heads(self) -> tuple[int, ...]:
        """The shape of one pair's targets."""
        return np.shape(self.targets.get("pairs", ()))[2:3]

    @property
    def units(self) -> list[Unit]:
        """The responses that have to share a row: each (chosen, rejected) pair, or each alone."""
        if "pairs" in self.targets:
            is_pair = np.atleast_3d(self.targets["pairs"]).any(2)
            return [(i, j) for i, j in np.argwhere(is_pair).tolist()]
        return [(i,) for i, ids in enumerate(self.responses) if len(ids)]


class BatchShape(NamedTuple):
    """The most that a batch of groups can hold. Batches of one shape share compiled programs.

    Attributes:
        load: the number of groups, and their longest parts.
        rejected: the most pairs in which one response is the chosen one.
        target_ranks: for each target, 1 if it is given by response, and 2 if by pair.
        heads: the shape of one pair's targets.
    """

    load: Load
    rejected: int
    target_ranks: Mapping[str, int]
    heads: tuple[int, ...] = ()

    @classmethod
    def of(cls, groups: Iterable[Group], batch_size: int) -> "BatchShape":
        """Returns the shape that holds any `batch_size` of these groups."""
        count, sizes, rejected = 0, {(1, 1, 1)}, 1
        ranks: dict[str, int] | None = None
        heads: tuple[int, ...] = ()
        for group in groups:
            units, count = group.units, count + 1
            sizes |= {(p.prompt, p.least, p.size) for p in pieces_of([group.ids], [units])}
            rejected = max([rejected, *collections.Counter(unit[0] for unit in units).values()])
            own_ranks = {name: min(values.ndim, 2) for name, values in group.targets.items()}
            if ranks not in (None, own_ranks):
                raise ValueError(f"Groups differ in their targets: {ranks}, and {own_ranks}.")
            ranks, heads = own_ranks, group.heads
        prompt, unit, whole = np.max(list(sizes), 0).tolist()
        load = Load(groups=min(batch_size, count), prompt=prompt, unit=unit, group=whole)
        return cls(load, rejected, ranks or {}, heads)

    def rounded_up(self) -> "BatchShape":
        """Returns it with each size raised to a power of two, so that like batches share it."""

        def round_up(size: int) -> int:
            return 1 << max(size - 1, 0).bit_length()

        load = Load._make(map(round_up, self.load))
        return self._replace(load=load, rejected=round_up(self.rejected))

    def empty_targets(self, rows: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Returns a microbatch's targets, all zero, for a pack of that [N, T] shape."""
        by_rank = {1: rows, 2: (*rows, self.rejected, *self.heads)}
        targets: dict[str, np.ndarray] = {
            name: np.zeros(by_rank[rank], np.float32) for name, rank in self.target_ranks.items()
        }
        if "pairs" in targets:
            targets["rejected_at"] = np.zeros((*rows, self.rejected), np.int32)
        return targets


def lay_out_targets(
    layout: Layout, groups: Sequence[Group], shape: BatchShape
) -> dict[str, np.ndarray]:
    """Returns the groups' targets at the last token of each response in this layout.

    A pair's lie at its chosen response, and "rejected_at" has the place where the other one ends.
    """
    targets = shape.empty_targets(layout.pack.ids.shape)
    for number, units, row, ends in layout.placed:
        for name, values in groups[number].targets.items():
            for i, end in ends.items():
                if values.ndim == 1:
                    targets[name][row, end] = values[i]
                    continue
                rejected = [j for chosen, j in units if chosen == i]
                targets[name][row, end, : len(rejected)] = values[i, rejected]
                targets["rejected_at"][row, end, : len(rejected)] = [ends[j] for j in rejected]
    return targets
