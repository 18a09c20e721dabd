"""Separates a merged LoRA adapter from the weights again, for a model that runs in bfloat16.

A base model's weights are exact in bfloat16, so rounding the merged weights undoes every change
smaller than half of their last bit. A separate adapter is added to a layer's output in float32.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from crisp_jax.models.io.adapters import Merged
from crisp_jax.models.io.layouts import InMemory

_PROJECTION = re.compile(r"model\.layers\.(\d+)\.[\w.]+\.(\w+_proj|in_proj_\w+)\.weight")
_SAMPLED_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Changes:
    """The LoRA updates to the layers' projections, keyed by each weight's stored name."""

    by_name: Mapping[str, Merged]

    @classmethod
    def among(cls, tensors: Mapping[str, Any]) -> "Changes":
        """Returns the updates of those projections in `tensors` that have a merged adapter."""
        merged = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Merged)}
        return cls({name: tensor for name, tensor in merged.items() if _PROJECTION.fullmatch(name)})

    @classmethod
    def joined(cls, several: Sequence["Changes"]) -> "Changes":
        """Returns their sum, as one adapter per weight: concatenated by rank, with a scale of 1."""
        joined = {}
        for name in {name for changes in several for name in changes.by_name}:
            parts = [changes.by_name[name] for changes in several if name in changes.by_name]
            a = np.concatenate([part.a[:].astype(np.float32) for part in parts], -2)
            b = np.concatenate([part.scale * part.b[:].astype(np.float32) for part in parts], -1)
            joined[name] = Merged(parts[0].weight, InMemory(a), InMemory(b), 1.0)
        return cls(joined)

    @property
    def ranks(self) -> tuple[int, int]:
        """The highest rank outside the experts, and in them. Others are padded to those."""
        ranks = {name: own.a.get_shape()[-2] for name, own in self.by_name.items()}
        in_experts = max((rank for name, rank in ranks.items() if ".experts." in name), default=0)
        others = (rank for name, rank in ranks.items() if ".experts." not in name)
        return max(others, default=min(in_experts, 1)), in_experts

    def taken_out(self, tensors: Mapping[str, Any], layers: int) -> dict[str, Any]:
        """Returns `tensors` with the lowest `layers`' updates moved into `kept_a` and `kept_b`.

        The adapter's scale is in `kept_b`. A projection that has no change gets zeros.
        """
        result, ranks = dict(tensors), self.ranks
        matches = filter(None, map(_PROJECTION.fullmatch, tensors))
        for name in (match[0] for match in matches if int(match[1]) < layers):
            *experts, rows, columns = tensors[name].get_shape()
            rank = ranks[len(experts)]
            a = np.zeros((*experts, rank, columns), np.float32)
            b = np.zeros((*experts, rows, rank), np.float32)
            if update := self.by_name.get(name):
                used = update.a.get_shape()[-2]
                a[..., :used, :] = update.a[:]
                b[..., :used] = update.scale * update.b[:].astype(np.float32)
                result[name] = Merged(tensors[name], update.a, update.b, -update.scale)
            stem = name.removesuffix("weight")
            result |= {f"{stem}kept_a": InMemory(a), f"{stem}kept_b": InMemory(b)}
        return result

    def lost_share(self, tensors: Mapping[str, Any]) -> float:
        """Returns the share of the changes that rounding the merged `tensors` to bfloat16 undoes.

        It is measured along the changes themselves, on the first rows of each weight.
        """
        kept = whole = 0.0
        for name, update in self.by_name.items():
            *experts, rows, _ = update.get_shape()
            first = *(slice(0, 1) for _ in experts), slice(0, min(_SAMPLED_ROWS, rows))
            merged, change = tensors[name][first].astype(np.float32), update.change(first)
            after, before = (
                x.astype(jnp.bfloat16).astype(float) for x in (merged, merged - change)
            )
            kept += float(np.sum((after - before) * change))
            whole += float(np.sum(np.square(change, dtype=float)))
        return max(1 - kept / whole, 0.0) if whole else 0.0
