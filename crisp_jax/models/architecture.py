"""Describes a decoder's shape. Each module in `families` reads one from a transformers config."""

import dataclasses
from typing import NamedTuple


class AttentionSpec(NamedTuple):
    """A layer's sliding window and soft cap on attention scores. 0 turns either off."""

    window: int = 0  # A token attends to this many of the latest tokens, itself included.
    cap: float = 0.0  # A score s becomes cap × tanh(s / cap).


FULL_ATTENTION = AttentionSpec()


class CacheKind(NamedTuple):
    """What a layer keeps of a sequence in the sampler: keys and values, or one recurrent state."""

    window: int = 0  # Above 0, only this many of the latest tokens' keys are kept.
    is_state: bool = False


@dataclasses.dataclass(frozen=True)
class AttentionKind:
    """A layer that mixes tokens by softmax attention."""

    kv_heads: int
    head_size: int
    # One for each pair of a head's first values. The others, and any at 0, are not rotated.
    rope_frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    rope_scale: float = 1.0
    spec: AttentionSpec = FULL_ATTENTION
    query_scale: float = 1.0  # Multiplies the usual scale of 1 / √head_size.
    keys_from: int | None = None  # The earlier layer whose keys and values it reads, if any.
    has_values: bool = True  # If not, one projection gives both keys and values.

    @property
    def cache(self) -> CacheKind:
        return CacheKind(window=self.spec.window)

    @property
    def has_cache(self) -> bool:
        return self.keys_from is None

    def without_rope(self) -> "AttentionKind":
        still = (0.0,) * len(self.rope_frequencies)
        return dataclasses.replace(self, rope_frequencies=still, rope_scale=1.0)


@dataclasses.dataclass(frozen=True)
class DeltaNetKind:
    """A layer that mixes tokens by a short convolution and then a recurrence, Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # The tokens that the convolution covers.

    cache = CacheKind(is_state=True)
    has_cache = True

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The width of a key head's query and key, and of the values that go with it."""
        return 2 * self.key_size + self.values_per_key * self.value_size


MixerKind = AttentionKind | DeltaNetKind


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """The settings that may differ between a model's layers."""

    mixer: MixerKind
    mlp_width: int  # Of the MLP that every token goes through. Beside experts, it may be 0.
    has_experts: bool = False

    def with_mixer(self, mixer: MixerKind) -> "LayerKind":
        return dataclasses.replace(self, mixer=mixer)


@dataclasses.dataclass(frozen=True)
class Experts:
    """The mixture of experts in the layers that have one."""

    count: int
    chosen: int  # The number that each token is routed to.
    width: int
    rescales: bool = True  # Whether the chosen experts' weights are scaled to sum to 1.
    # In Gemma they have norms of their own beside the MLP. In Qwen that is a gated, shared expert.
    has_own_norms: bool = False


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes and options that tell one supported decoder from another."""

    vocab_size: int
    width: int
    heads: int
    norm_eps: float
    tied: bool
    kinds: tuple[LayerKind, ...]  # One for each layer.
    context: int  # The context length, in tokens.
    qk_norm: bool = False
    value_norm: bool = False  # An RMSNorm with no weight, on each head's values.
    attention_gate: bool = False  # The queries' projection also gives a gate on the output.
    rope_is_interleaved: bool = False  # It rotates neighbouring pairs, and not two halves.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    activation: str = "silu"
    norm_offset: float = 0.0  # Added to each norm's weight.
    output_norms: bool = False  # Adds a norm after attention and after the MLP, as Gemma does.
    centred_norms: bool = False  # LayerNorm with no bias, in place of RMSNorm.
    # The norms before attention and before the MLP. With only one, the two run side by side.
    norm_names: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    layer_scalars: bool = False  # Each layer's output is multiplied by a stored number.
    per_layer_width: int = 0  # Above 0, each layer also gets an embedding of this width.
    logit_scale: float = 1.0
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # A soft cap on the logits, with the formula of `AttentionSpec.cap`.
    experts: Experts | None = None

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def mlp_matrices(self) -> int:
        """xIELU has no gate."""
        return 2 if self.activation == "xielu" else 3

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        """One for each layer that has attention."""
        return [kind.mixer for kind in self.kinds if isinstance(kind.mixer, AttentionKind)]

    def cut_to(self, layers: int) -> "Architecture":
        """Returns the architecture of this many of the lowest layers, or at 0 of them all."""
        return dataclasses.replace(self, kinds=self.kinds[: layers or None])
