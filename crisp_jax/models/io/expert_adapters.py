"""Converts the experts' LoRA adapters between our layout and that of PEFT's `target_parameters`.

We have an [E, r, I] and an [E, O, r] for each of the gate, up and down projections. PEFT joins the
gate and the up, and stores an [E r, I] and an [O, r E]. The first of a module's two adapted
parameters is under `base_layer`.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from crisp_jax.models.io.layouts import InMemory

_STORED_A = re.compile(r"(.*\.experts\.)(base_layer\.)?lora_A\.weight")


def fused(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns our `MODULE.lora_a` and `MODULE.lora_b`, with those of experts in PEFT's layout."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for stem in expert_modules(tensors):
        (gate_a, up_a, down_a), (gate_b, up_b, down_b) = (
            [tensors[f"{stem}.{part}_proj.lora_{side}"] for part in ("gate", "up", "down")]
            for side in "ab"
        )
        both_a = np.concatenate([gate_a, up_a], 1)
        both_b = np.block([[gate_b, 0 * up_b], [0 * gate_b, up_b]])
        for module, a, b in ((f"{stem}.base_layer", both_a, both_b), (stem, down_a, down_b)):
            result[f"{module}.lora_a"] = a.reshape(-1, a.shape[-1])
            result[f"{module}.lora_b"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
    return result


def expert_modules(tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Returns the names of the layers' `experts` that have adapters among our tensors."""
    ending = ".experts.down_proj.lora_a"
    return [name.removesuffix(".down_proj.lora_a") for name in tensors if name.endswith(ending)]


def unfused(
    own: Mapping[str, Any], base: Mapping[str, Any], *, by_expert: bool = False
) -> tuple[dict[str, Any], dict[str, tuple[str, int]]]:
    """Returns a PEFT adapter's tensors, with those of fused experts in our layout.

    The second result has the stored parameter's name and rank for each weight that those change,
    since its scale depends on them. Ranks that a projection doesn't use are left out. With
    `by_expert`, B is stored as [O, E r].
    """
    result, stored_as = dict(own), {}
    for found in filter(None, map(_STORED_A.fullmatch, own)):
        stem, name_b = found[1], found[0].replace(".lora_A.", ".lora_B.")
        if name_b not in own or f"{stem}down_proj.weight" not in base:
            continue
        E, *down_shape = base[f"{stem}down_proj.weight"].get_shape()
        a, b = (result.pop(name)[:].astype(np.float32) for name in (found[0], name_b))
        a = a.reshape(E, -1, a.shape[-1])
        b = b.reshape(len(b), E, -1) if by_expert else b.reshape(len(b), -1, E).mT
        b = b.swapaxes(0, 1)
        parts = ("down",) if [b.shape[1], a.shape[2]] == down_shape else ("gate", "up")
        for part, rows in zip(parts, np.array_split(b, len(parts), axis=1), strict=True):
            used = np.flatnonzero(rows.any((0, 1))).tolist() or [0]
            result[f"{stem}{part}_proj.lora_A.weight"] = InMemory(a[:, used])
            result[f"{stem}{part}_proj.lora_B.weight"] = InMemory(rows[..., used])
            stored_as[f"{stem}{part}_proj.weight"] = f"{stem}{'_'.join(parts)}_proj", a.shape[1]
    return result, stored_as
