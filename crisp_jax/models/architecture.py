"""The shape of a decoder. Each file in `families` reads one from a transformers config."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """What may differ between a model's layers. Their weights all have the same shapes."""

    rope_frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # Zeros turn nothing.
    rope_scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that tells one supported decoder from another."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    tied: bool
    kinds: tuple[LayerKind, ...]  # One for each layer.
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def period(self) -> int:
        """The layers after which their kinds repeat."""
        kinds = self.kinds
        return next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[:-n])
