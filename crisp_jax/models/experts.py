"""A mixture of experts, in place of a layer's MLP or beside it. No token is dropped.

The "expert" axis is split over the mesh's tensor axis, whose devices all hold the same tokens. So
no all-to-all is needed: each device applies its own experts, and the results are summed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.models.architecture import Architecture, Experts
from crisp_jax.models.linear import Linear, WeightSpec
from crisp_jax.models.mlp import ACTIVATIONS, MLP
from crisp_jax.models.norm import rms_normalised
from crisp_jax.models.products import grouped_project, project
from crisp_jax.parallel.runtime import Runtime


class Routing(NamedTuple):
    """Sums over some tokens, for each expert."""

    choices: Float[Array, "*layers E"]  # How often it was chosen.
    probabilities: Float[Array, "*layers E"]


class Routes(NamedTuple):
    """Where a router sends each token."""

    probabilities: Float[Array, "B T E"]
    chosen: Int[Array, "B T k"]
    gates: Float[Array, "B T k"]

    @classmethod
    def of(cls, x: Array, router: Linear, experts: Experts, runtime: Runtime) -> "Routes":
        probabilities = jax.nn.softmax(project(x, router.weight[...], runtime, dtype="float32"))
        gates, chosen = jax.lax.top_k(probabilities, experts.chosen)
        gates /= gates.sum(-1, keepdims=True) if experts.rescales else 1
        return cls(probabilities, chosen, gates)

    def summed(self, counted: Bool[Array, "B T"]) -> Routing:
        choices = jax.nn.one_hot(self.chosen, self.probabilities.shape[-1]).sum(-2)
        each = choices, self.probabilities
        return Routing._make(jnp.where(counted[..., None], x, 0).sum((0, 1)) for x in each)


class _Matrices(NamedTuple):
    """One projection of every expert. An adapter is its A and its scaled B."""

    weight: Float[Array, "E O I"]
    trained: tuple[Array, Array] | None
    kept: tuple[Array, Array] | None

    @classmethod
    def of(cls, linear: Linear, dtype: jnp.dtype) -> "_Matrices":
        def adapter(a: nnx.Variable | None, b: nnx.Variable | None, scale: float) -> tuple | None:
            return None if a is None or b is None else (a[...], scale * b[...])

        trained = adapter(linear.lora_a, linear.lora_b, linear.lora_scale)
        every = cls(linear.weight[...], trained, adapter(linear.kept_a, linear.kept_b, 1.0))
        return jax.tree.map(lambda x: x.astype(dtype), every)


class ExpertMLPs(nnx.Module):
    def __init__(self, spec: WeightSpec, arch: Architecture, experts: Experts) -> None:
        spec = spec._replace(lora_rank=spec.expert_ranks[0], kept_rank=spec.expert_ranks[1])
        width, inner = ("embed", arch.width), (None, experts.width)
        self.gate_proj = Linear(spec, width, inner, experts=experts.count)
        self.up_proj = Linear(spec, width, inner, experts=experts.count)
        self.down_proj = Linear(spec, inner, width, experts=experts.count)
        self.activation = arch.activation

    def __call__(
        self, x: Float[Array, "B T D"], routes: Routes, runtime: Runtime
    ) -> Float[Array, "B T D"]:
        parts = self.gate_proj, self.up_proj, self.down_proj
        matrices = [_Matrices.of(part, x.dtype) for part in parts]
        expert_ids = jnp.arange(len(matrices[0].weight))
        rows, by_expert = runtime.spec(x, "batch"), runtime.spec(expert_ids, "expert")
        results = runtime.sharding((len(expert_ids), len(x)), ("expert", "batch")).spec
        apply = runtime.on_each_device(
            functools.partial(_apply_local_experts, runtime, self.activation),
            (rows, rows, rows, rows, by_expert, by_expert),
            results,
        )
        gates, lora_mask = routes.gates.astype(x.dtype), self.up_proj.lora_mask
        return apply(x, gates, routes.chosen, lora_mask, expert_ids, matrices).sum(0)


class Mixture(nnx.Module):
    """Qwen's router and experts, with any shared expert. LoRA leaves the two gates alone."""

    def __init__(self, spec: WeightSpec, arch: Architecture, experts: Experts, shared: int) -> None:
        plain, width = spec.without_adapters(), ("embed", arch.width)
        self.gate = Linear(plain, width, (None, experts.count))
        self.experts, self.options = ExpertMLPs(spec, arch, experts), experts
        self.shared_expert = MLP(spec, arch, shared) if shared else None
        self.shared_expert_gate = Linear(plain, width, (None, 1)) if shared else None

    def __call__(self, x: Float[Array, "B T D"], runtime: Runtime) -> tuple[Array, Routes]:
        routes = Routes.of(x, self.gate, self.options, runtime)
        output = self.experts(x, routes, runtime)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            gate = jax.nn.sigmoid(self.shared_expert_gate(x, runtime))
            output += gate * self.shared_expert(x, runtime)
        return output, routes


class NormedRouter(nnx.Module):
    """Gemma's router, which reads the residual stream and has a scale for each expert."""

    def __init__(self, spec: WeightSpec, arch: Architecture, experts: Experts) -> None:
        self.proj = Linear(spec.without_adapters(), ("embed", arch.width), (None, experts.count))
        self.scale = spec.weight((None, arch.width))
        self.per_expert_scale = spec.weight((None, experts.count))
        self.options, self.eps = experts, arch.norm_eps

    def __call__(self, x: Float[Array, "B T D"], runtime: Runtime) -> Routes:
        normed = rms_normalised(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5
        inputs = runtime.whole_width(normed.astype(x.dtype))
        routes = Routes.of(inputs, self.proj, self.options, runtime)
        return routes._replace(gates=routes.gates * self.per_expert_scale[...][routes.chosen])


def _apply_local_experts(
    runtime: Runtime,
    activation: str,
    x: Float[Array, "B T D"],
    gates: Float[Array, "B T k"],
    chosen: Int[Array, "B T k"],
    lora_mask: Bool[Array, "B T rank"] | None,
    expert_ids: Int[Array, " E"],
    matrices: list[_Matrices],
) -> Float[Array, "1 B T D"]:
    """Returns this device's experts' share of the output.

    Token-expert pairs are sorted by expert. Those of other devices' experts go last, unused.
    """
    (gate, up, down), E = matrices, len(expert_ids)
    expert = chosen.ravel() - expert_ids[0]
    expert = jnp.where((expert >= 0) & (expert < E), expert, E)
    order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=E + 1)[:E]
    is_local = (expert[order] < E)[:, None]

    def by_pair(by_token: Array) -> Array:
        return jax.lax.collapse(by_token, 0, 2)[order // chosen.shape[-1]]

    def product(rows: Array, weight: Array) -> Array:
        """Masks the rows past the last group, whose outputs and gradients are undefined."""
        results = grouped_project(jnp.where(is_local, rows, 0), weight, sizes, runtime)
        return jnp.where(is_local, results, 0)

    def adapted(rows: Array, own: _Matrices) -> Array:
        """With an adapter the result is in f32, since a small change to bf16 would be lost."""
        results = product(rows, own.weight)
        for adapter, mask in ((own.trained, lora_mask), (own.kept, None)):
            if adapter is not None:
                low = product(rows, adapter[0])
                low = low if mask is None else jnp.where(by_pair(mask), low, 0)
                results += product(low, adapter[1]).astype(jnp.float32)
        return results

    rows = by_pair(x)
    inner = ACTIVATIONS[activation](adapted(rows, gate)) * adapted(rows, up)
    rows = adapted(inner.astype(x.dtype), down)[jnp.argsort(order)].reshape(*gates.shape, -1)
    return (rows * gates[..., None]).sum(-2).astype(x.dtype)[None]
