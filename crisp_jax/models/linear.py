"""Declares weights, and the linear layer with its LoRA adapters.

A new module holds shapes, not arrays, so that shardings and memory are known before anything loads.
Each weight names its logical axes, and modules have transformers' names and layouts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from crisp_jax.models.products import int8_project, project, unrounded_project
from crisp_jax.parallel.runtime import Runtime


class Frozen(nnx.Variable):
    """A weight that is not trained. Trained ones are `nnx.Param`."""


class WeightSpec(NamedTuple):
    """How the weights of one part of the model are declared."""

    trained: bool
    dtype: str
    # The leading shape, which is (layers,) for layers that are scanned.
    stack: tuple[int, ...] = ()
    lora_rank: int = 0
    lora_alpha: float = 0.0
    kept_rank: int = 0  # The rank of a frozen adapter, which holds what earlier runs trained.
    expert_ranks: tuple[int, int] = (0, 0)  # The same two ranks, for the experts.

    def without_adapters(self) -> "WeightSpec":
        return self._replace(lora_rank=0, kept_rank=0)

    def weight(self, *axes: tuple[str | None, int]) -> nnx.Variable:
        """Returns an abstract weight with these (logical name, size) axes. A trained one is f32."""
        shape = (*self.stack, *(size for _, size in axes))
        names = (*(None for _ in self.stack), *(name for name, _ in axes))
        kind, dtype = (nnx.Param, "float32") if self.trained else (Frozen, self.dtype)
        return kind(jax.ShapeDtypeStruct(shape, dtype), axes=names)


class BareWeight(nnx.Module):
    """A weight that its parent applies. It is a module so as to have transformers' name."""

    def __init__(self, spec: WeightSpec, *axes: tuple[str | None, int]) -> None:
        self.weight = spec.weight(*axes)


class Linear(nnx.Module):
    """x Wᵀ + b, plus the LoRA adapters that the spec asks for: a trained and a frozen one.

    With `experts`, it holds that many of each matrix, and `experts.py` applies them.

    Attributes:
        weight_scale: the [O, 1] scales of an int8 weight. See `in_int8`.
        lora_mask: the ranks of the trained adapter that each token uses. See `choosing_adapters`.
    """

    weight_scale: nnx.Variable | None = None
    lora_mask: Bool[Array, "... rank"] | None = None

    def __init__(
        self,
        spec: WeightSpec,
        inputs: tuple[str | None, int],
        outputs: tuple[str | None, int],
        *,
        bias: bool = False,
        experts: int = 0,
    ) -> None:
        each = [("expert", experts)] if experts else []
        self.weight = spec.weight(*each, outputs, inputs)
        self.bias = spec.weight(outputs) if bias else None
        adapter, rank = spec._replace(trained=True), (None, spec.lora_rank)
        self.lora_a = adapter.weight(*each, rank, inputs) if spec.lora_rank else None
        self.lora_b = adapter.weight(*each, outputs, rank) if spec.lora_rank else None
        self.lora_scale = spec.lora_alpha / max(spec.lora_rank, 1)
        kept, rank = spec._replace(dtype="float32"), (None, spec.kept_rank)
        self.kept_a = kept.weight(*each, rank, inputs) if spec.kept_rank else None
        self.kept_b = kept.weight(*each, outputs, rank) if spec.kept_rank else None

    def __call__(self, x: Float[Array, "... I"], runtime: Runtime) -> Float[Array, "... O"]:
        deltas = []
        if self.lora_a is not None and self.lora_b is not None:
            low = project(x, self.lora_a[...], runtime)
            low = low if self.lora_mask is None else jnp.where(self.lora_mask, low, 0)
            deltas.append(self.lora_scale * _in_float32(low, self.lora_b[...], runtime))
        if self.kept_a is not None and self.kept_b is not None:
            low = project(x, self.kept_a[...], runtime)
            deltas.append(_in_float32(low, self.kept_b[...], runtime))
        if self.weight_scale is not None:
            y = int8_project(x, self.weight[...], self.weight_scale[...])
            y = sum(deltas, y).astype(x.dtype)
        elif deltas:  # The sum is in f32, because a small change to a bf16 result would be lost.
            y = sum(deltas, _in_float32(x, self.weight[...], runtime)).astype(x.dtype)
        else:
            y = project(x, self.weight[...], runtime)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def _in_float32(x: Array, weight: Array, runtime: Runtime) -> Array:
    if x.dtype == jnp.float32:
        return project(x, weight, runtime)
    return unrounded_project(x, weight.astype(x.dtype))
