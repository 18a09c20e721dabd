"""A decoder layer: attention or a recurrence, and then an MLP, experts or both."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from crisp_jax.models.architecture import Architecture, AttentionKind, LayerKind
from crisp_jax.models.delta_net import DeltaNet
from crisp_jax.models.experts import ExpertMLPs, Mixture, NormedRouter, Routes
from crisp_jax.models.linear import Linear, WeightSpec
from crisp_jax.models.mlp import ACTIVATIONS, MLP
from crisp_jax.models.norm import Norm
from crisp_jax.models.self_attention import Attention, Rotary
from crisp_jax.parallel.runtime import Runtime

# Mixes the tokens, over a pack or a cache. It takes what `Attention` or `DeltaNet` gives it, and
# returns its output and whatever is to be kept, such as the cache.
Mix = Callable[..., tuple[Array, Any]]


class LayerOutput(NamedTuple):
    x: Float[Array, "B T D"]
    kept: Any
    routes: Routes | None


class DecoderLayer(nnx.Module):
    """One layer, or a stack of them to scan over. It has only the parts that its kind needs."""

    def __init__(self, spec: WeightSpec, arch: Architecture, kind: LayerKind) -> None:
        self.arch, width, norms = arch, ("embed", arch.width), list(arch.norm_names)
        if isinstance(kind.mixer, AttentionKind):
            self.self_attn = Attention(spec, arch, kind.mixer)
        else:
            self.linear_attn = DeltaNet(spec, arch, kind.mixer)
        self.experts_options = experts = arch.experts if kind.has_experts else None
        self.mlp: MLP | Mixture
        if experts and not experts.has_own_norms:
            self.mlp = Mixture(spec, arch, experts, kind.mlp_width)
        else:
            self.mlp = MLP(spec, arch, kind.mlp_width)
        if arch.output_norms:
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        if experts and experts.has_own_norms:
            self.router = NormedRouter(spec, arch, experts)
            self.experts = ExpertMLPs(spec, arch, experts)
            norms += ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
            norms += ["pre_feedforward_layernorm_2"]
        if arch.per_layer_width:
            plain, narrow = spec.without_adapters(), (None, arch.per_layer_width)
            self.per_layer_input_gate = Linear(plain, width, narrow)
            self.per_layer_projection = Linear(plain, narrow, width)
            norms += ["post_per_layer_input_norm"]
        if arch.layer_scalars:
            self.layer_scalar = spec._replace(trained=False, dtype="float32").weight((None, 1))
        for name in norms:
            setattr(self, name, Norm(spec, arch.width, arch))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        embedding: Float[Array, "B T narrow"] | None,
        rotary: Rotary | None,
        mix: Mix,
        runtime: Runtime,
    ) -> LayerOutput:
        """Returns the layer's output. `embedding` is its own, in a model that has such."""
        arch, (first, *second) = self.arch, self.arch.norm_names

        def added(x: Array, more: Array) -> Array:
            return runtime.constrain(x + more, "batch", None, "width")

        inputs = runtime.whole_width(self._normed(first, x))
        if rotary is None:
            mixed, kept = self.linear_attn(inputs, mix, runtime)
        else:
            mixed, kept = self.self_attn(inputs, rotary, mix, runtime)
        if not second:
            output, routes = self._feed_forward(inputs, x, runtime)
            return LayerOutput(added(x, mixed + output), kept, routes)
        before = second[0]
        if arch.output_norms:  # In Gemma, the second norm is on attention's output.
            mixed, before = self._normed(before, mixed), "pre_feedforward_layernorm"
        x = added(x, mixed)
        inputs = runtime.whole_width(self._normed(before, x))
        output, routes = self._feed_forward(inputs, x, runtime)
        if arch.output_norms:
            output = self._normed("post_feedforward_layernorm", output)
        x = added(x, output)
        if embedding is not None:
            gate = self.per_layer_input_gate(runtime.whole_width(x), runtime)
            own = self.per_layer_projection(ACTIVATIONS[arch.activation](gate) * embedding, runtime)
            x = added(x, self._normed("post_per_layer_input_norm", own))
        if arch.layer_scalars:
            x = (x * self.layer_scalar[...]).astype(x.dtype)
        return LayerOutput(x, kept, routes)

    def _feed_forward(
        self, inputs: Array, residual: Array, runtime: Runtime
    ) -> tuple[Array, Routes | None]:
        if isinstance(self.mlp, Mixture):
            return self.mlp(inputs, runtime)
        dense = self.mlp(inputs, runtime)
        if self.experts_options is None:
            return dense, None
        routes = self.router(residual, runtime)
        inputs = runtime.whole_width(self._normed("pre_feedforward_layernorm_2", residual))
        sparse = self._normed("post_feedforward_layernorm_2", self.experts(inputs, routes, runtime))
        return self._normed("post_feedforward_layernorm_1", dense) + sparse, routes

    def _normed(self, name: str, x: Array) -> Array:
        return getattr(self, name)(x)
