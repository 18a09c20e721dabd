"""The one decoder that serves every model family, with a language-model or a classifier head."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from crisp_jax.models.architecture import Architecture, MixerKind
from crisp_jax.models.embedding import look_up, look_up_in_place
from crisp_jax.models.experts import Routing
from crisp_jax.models.kernels.softmax import ATTENTION_OUTPUT
from crisp_jax.models.layers import DecoderLayer, Mix
from crisp_jax.models.linear import Linear, WeightSpec
from crisp_jax.models.norm import Norm
from crisp_jax.models.self_attention import Rotary
from crisp_jax.models.stacks import Block, blocks_of
from crisp_jax.parallel.runtime import Runtime

M = TypeVar("M", bound=nnx.Module)
Weights = dict[str, Array]
_policies = jax.checkpoint_policies
# What a layer saves for its backward pass, by `runtime.remat`. Even "none" recomputes the
# elementwise operations, which is faster than storing their results and reading them back.
_REMAT_POLICIES = {
    "none": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable,
        _policies.save_only_these_names(ATTENTION_OUTPUT),
    ),
    "cheap": _policies.dots_with_no_batch_dims_saveable,
    "full": _policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Says which of a model's weights are trained."""

    train_layers: int = 0  # Trains the top n layers, the final norm and the head; 0 trains all.
    lora_rank: int = 0  # Above 0, those layers train LoRA adapters in place of their weights.
    lora_alpha: float = 32.0
    lora_experts: bool = True  # Whether experts get adapters too.
    layers: int = 0  # Above 0, only this many of the lowest layers are kept.


class Place(NamedTuple):
    """The layer that a `Mix` is wanted for.

    Attributes:
        layer: its index. In a scan, that of a layer of its stack, with a window if any has one.
        slides: whether that window applies to it.
        lent: what was kept by the layer whose keys it reads, if there is one.
    """

    layer: int
    slides: ArrayLike
    lent: Any


class Decoded(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm, and a language model's `logit_scale`.
    kept: list[Any]  # What each layer's `Mix` returned beside its output.
    routing: Routing | None  # Of the layers that have experts.


class Decoder(nnx.Module):
    """A decoder whose weights start as shapes. `io.weights.load_weights` fills in the arrays.

    Args:
        arch: the sizes and options of the architecture.
        labels: 0 for a language model, 1 for a scalar head, 2 for a two-class head.
        tuning: which weights are trained. None freezes everything.
        dtype: the type of frozen weights. Trained ones and a classifier's head are always f32.
        kept_ranks: those of the frozen adapters, which hold what earlier LoRA runs trained: outside
            the experts, and in them. Only layers whose own weights are frozen have such adapters.

    Attributes:
        blocks: the layers of each of `stacks`, grouped as they are scanned.
        routings: if a list is put here, each pass over a pack adds its `Routing`.
    """

    routings: list[Routing] | None = None

    def __init__(
        self,
        arch: Architecture,
        *,
        labels: int = 0,
        tuning: Tuning | None = None,
        dtype: str = "float32",
        kept_ranks: tuple[int, int] = (0, 0),
    ) -> None:
        self.arch = arch = arch.cut_to(tuning.layers if tuning else 0)
        trained = min(tuning.train_layers or arch.layers, arch.layers) if tuning else 0
        rank, alpha = (tuning.lora_rank, tuning.lora_alpha) if tuning else (0, 0.0)
        self.trained_layers, self.has_adapters = trained, bool(rank)
        self.lora_scale = alpha / max(rank, 1)
        trains_weights = tuning is not None and not rank
        embeddings = WeightSpec(trains_weights and trained == arch.layers, dtype)
        vocab, width = ("vocab", arch.vocab_size), ("embed", arch.width)

        self.embed_tokens = Linear(embeddings, width, vocab)
        if arch.per_layer_width:
            of_all_layers = arch.layers * arch.per_layer_width
            self.embed_tokens_per_layer = Linear(embeddings, ("embed", of_all_layers), vocab)
            self.per_layer_model_projection = Linear(embeddings, width, (None, of_all_layers))
            self.per_layer_projection_norm = Norm(embeddings, arch.per_layer_width, arch)

        # Frozen layers form separate stacks, which the backward pass never enters.
        self.frozen_layers = arch.layers - trained * trains_weights  # These are the lowest layers.
        kept, kept_in_experts = kept_ranks
        lower = upper = WeightSpec(False, dtype, kept_rank=kept, expert_ranks=(0, kept_in_experts))
        if trains_weights:
            upper = WeightSpec(True, dtype)
        elif tuning:
            in_experts = rank * tuning.lora_experts, kept_in_experts
            upper = lower._replace(lora_rank=rank, lora_alpha=alpha, expert_ranks=in_experts)
        edge = arch.layers - trained
        self.blocks = (*blocks_of(arch, range(edge)), *blocks_of(arch, range(edge, arch.layers)))

        def stack(layers: range) -> DecoderLayer:
            spec = lower if layers[0] < edge else upper
            return DecoderLayer(spec._replace(stack=(len(layers),)), arch, arch.kinds[layers[0]])

        self.stacks = nnx.List(list(map(stack, self.stack_layers)))
        self.norm = Norm(WeightSpec(trains_weights, dtype), arch.width, arch)
        self.lm_head = None if labels or arch.tied else Linear(embeddings, width, vocab)
        head = WeightSpec(tuning is not None, "float32")
        self.score = Linear(head, (None, arch.width), (None, labels)) if labels else None

    @property
    def stack_layers(self) -> list[range]:
        """The layers of each of `stacks`. An `unstacked` model has none."""
        return list(itertools.chain.from_iterable(self.blocks))

    def layers_of(self, name: str) -> range:
        """Returns the layers whose weights lie under this dotted name, or none."""
        return (
            self.stack_layers[int(name.split(".")[1])] if name.startswith("stacks.") else range(0)
        )

    @property
    def unembedding(self) -> Float[Array, "V D"]:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def embed(
        self, tokens: Int[Array, "B T"], runtime: Runtime
    ) -> tuple[Float[Array, "B T D"], Float[Array, "layers B T narrow"] | None]:
        """Returns the first layer's input, and each layer's own embedding if the model has such."""
        arch, x = self.arch, look_up(self.embed_tokens.weight[...], tokens, runtime)
        x = x if arch.embedding_scale == 1 else x * arch.embedding_scale
        x = runtime.constrain(x, "batch", None, "width")
        if not arch.per_layer_width:
            return x, None
        shape = *tokens.shape, arch.layers, arch.per_layer_width
        projected = self.per_layer_model_projection(runtime.whole_width(x), runtime)
        projected = self.per_layer_projection_norm(projected.reshape(shape) * arch.width**-0.5)
        rows = look_up_in_place(self.embed_tokens_per_layer.weight[...], tokens, runtime)
        both = (projected + rows.reshape(shape) * arch.per_layer_width**0.5) * 0.5**0.5
        return x, runtime.constrain(jnp.moveaxis(both, 2, 0), None, "batch")

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        mix_at: Callable[[Place], Mix],
        runtime: Runtime,
        counted: Bool[Array, "B T"] | None = None,
    ) -> Decoded:
        """Runs the layers, each with the `Mix` for its place. Routing sums over `counted`."""
        arch, (x, embeddings) = self.arch, self.embed(tokens, runtime)
        mixers = [kind.mixer for kind in arch.kinds]
        rotaries = {mixer: Rotary.at(positions, mixer) for mixer in dict.fromkeys(mixers)}
        kept: list[Any] = [None] * arch.layers

        def apply(layers: range, x: Array, turn: ArrayLike, inputs: tuple) -> tuple[Array, Any]:
            """Applies the layer `layers[turn]`, from its module and its own embedding."""
            (layer, embedding), own = inputs, [mixers[i] for i in layers]
            widest = max(layers, key=lambda i: mixers[i].cache.window)
            rotary, slides = _in_turn(own, turn, lambda m: (rotaries[m], m.cache.window > 0))
            source = getattr(own[0], "keys_from", None)
            mix = mix_at(Place(widest, slides, None if source is None else kept[source]))
            x, own_kept, routes = layer(x, embedding, rotary, mix, runtime)
            is_summed = routes is not None and counted is not None
            return x, (own_kept, routes.summed(counted) if is_summed else None)

        def embeddings_at(index: int | slice) -> Array | None:
            return None if embeddings is None else embeddings[index]

        routings, stacks = [], iter(self.stacks)
        for block in self.blocks:
            inputs = [(next(stacks), embeddings_at(slice(r.start, r.stop, r.step))) for r in block]
            x, outputs = _scan(apply, block, x, inputs, runtime)
            for layers, (own_kept, routing) in zip(block, outputs, strict=True):
                routings += [] if routing is None else [routing]
                for turn, i in enumerate(layers):
                    kept[i] = jax.tree.map(operator.itemgetter(turn), own_kept)
        for i, layer in enumerate(stacks):  # Only an `unstacked` model has any left.
            x, (kept[i], _) = apply(range(i, i + 1), x, 0, (layer, embeddings_at(i)))
        x, scale = self.norm(x), arch.logit_scale if self.score is None else 1
        routing = Routing(*map(jnp.concatenate, zip(*routings, strict=True))) if routings else None
        return Decoded(runtime.whole_width(x if scale == 1 else x * scale), kept, routing)


def _in_turn(kinds: Sequence[MixerKind], turn: ArrayLike, of: Callable[[MixerKind], Any]) -> Any:
    """Returns `of(kinds[turn])`, for a `turn` that may be traced."""
    first, *others = distinct = list(dict.fromkeys(kinds))
    if not others:
        return of(first)
    index = jnp.array([distinct.index(kind) for kind in kinds])[turn]
    return jax.tree.map(lambda *each: jnp.array(each)[index], *map(of, distinct))


def _scan(
    apply: Callable, block: Block, x: Array, inputs: list[tuple], runtime: Runtime
) -> tuple[Array, list[Any]]:
    """Scans over a block. Each turn applies one layer of each of its stacks."""
    turns = len(block[0])

    def one_turn(x: Array, given: tuple[Array, list[tuple]]) -> tuple[Array, list[Any]]:
        outputs = []
        for layers, own in zip(block, given[1], strict=True):
            with_remat = jax.checkpoint(
                functools.partial(apply, layers),
                # Only a loop with one layer in its body keeps XLA from undoing or hoisting it.
                prevent_cse=len(block) > 1 or turns == 1,
                policy=_REMAT_POLICIES[runtime.remat],
            )
            x, output = with_remat(x, given[0], own)
            outputs.append(output)
        return x, outputs

    return jax.lax.scan(one_turn, x, (jnp.arange(turns), inputs))


def map_weights(fn: Callable[[str, nnx.Variable], Any], model: M) -> M:
    """Returns a copy of `model` in which each weight is `fn(dotted name, variable)`."""
    return jax.tree.map_with_path(
        lambda path, v: v.replace(fn(jax.tree_util.keystr(path, simple=True, separator="."), v)),
        model,
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )


def named_weights(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Returns every weight's variable, keyed by its dotted name."""
    found: dict[str, nnx.Variable] = {}
    map_weights(found.setdefault, model)
    return found


def split_trained(model: Decoder) -> tuple[Weights, Decoder]:
    """Returns the trained weights by dotted name, and the model with None in their places."""
    trained = {
        name: v.get_value() for name, v in named_weights(model).items() if isinstance(v, nnx.Param)
    }
    return trained, with_weights(model, dict.fromkeys(trained))


def with_weights(model: Decoder, weights: Mapping[str, Any]) -> Decoder:
    """Returns a copy of `model` in which the named weights are replaced."""
    return map_weights(lambda name, v: weights.get(name, v.get_value()), model)


def copy_modules(model: M) -> M:
    """Returns a copy of the modules that shares their arrays."""
    return jax.tree.map(lambda x: x, model)


def without_adapters(model: Decoder) -> Decoder:
    """Returns a copy of `model` without the LoRA adapters that are being trained."""
    model = copy_modules(model)
    for _, node in list(nnx.iter_modules(model)):
        if isinstance(node, Linear):
            node.lora_a = node.lora_b = None
    return model


def unstacked(model: Decoder) -> Decoder:
    """Returns a copy of `model` with a separate module for each layer, for decoding.

    A scan over stacked layers would copy every weight at each decoded token.
    """

    def layer(stack: DecoderLayer, turn: int) -> DecoderLayer:
        return jax.tree.map(
            lambda v: type(v)(v[turn], axes=v.axes[1:]),
            stack,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    model = copy_modules(model)
    by_index = {
        i: layer(stack, turn)
        for stack, layers in zip(model.stacks, model.stack_layers, strict=True)
        for turn, i in enumerate(layers)
    }
    model.stacks, model.blocks = nnx.List([by_index[i] for i in sorted(by_index)]), ()
    return model
