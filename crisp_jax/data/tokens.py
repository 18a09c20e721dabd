"""Sequences of ids in a rectangle, as the sampler writes them. Models read packs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class Tokens(NamedTuple):
    """Sequences padded on the right. Lengths alone mark the padding; its ids mean nothing."""

    ids: Int[Array, "... L"]
    length: Int[Array, "..."]

    @property
    def mask(self) -> Bool[Array, "... L"]:
        return jnp.arange(self.ids.shape[-1]) < self.length[..., None]


def pad_tokens(rows: Sequence[Sequence[int]], count: int, width: int) -> Tokens:
    """`rows`, then empty ones up to `count`, as NumPy arrays."""
    ids, length = np.zeros((count, width), np.int32), np.zeros(count, np.int32)
    for i, row in enumerate(rows):
        ids[i, : len(row)], length[i] = row, len(row)
    return Tokens(ids, length)  # type: ignore[arg-type]
