"""An example together with the group of ids that it is trained as."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from crisp_jax.data.grouping import Example
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.training.groups import Group

_ONE_PAIR = np.array([[0, 1], [0, 0]], np.float32)


class Item(NamedTuple):
    example: Example
    group: Group
    cut_count: int = 0  # How many of its prompt and its responses were cut to fit.
    head: int = 0  # The output of a reward model that rates it.

    @classmethod
    def of(cls, example: Example, ids: EncodedGroup, **targets: np.ndarray) -> "Item":
        return cls(example, Group(ids.prompt, ids.responses, targets), ids.cut)

    def with_targets(self, **more: np.ndarray) -> "Item":
        targets = {**self.group.targets, **more}
        return self._replace(group=dataclasses.replace(self.group, targets=targets))

    def as_rows(self) -> Iterator["Item"]:
        """Yields an item for each pair, as often as it was given, or else for each response."""
        group = self.group
        for unit in group.units:
            targets = {
                name: values[list(unit)] if values.ndim == 1 else _ONE_PAIR * values[unit]
                for name, values in group.targets.items()
            }
            times = 1
            if "pairs" in targets:
                times, targets["pairs"] = int(group.targets["pairs"][unit]), _ONE_PAIR
            row = Group(group.prompt, [group.responses[i] for i in unit], targets)
            yield from [Item(self.example, row, head=self.head)] * times
