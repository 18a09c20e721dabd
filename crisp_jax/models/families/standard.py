"""Reads the keys that transformers' decoder configs have in common."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from crisp_jax.models.architecture import (
    Architecture,
    AttentionKind,
    AttentionSpec,
    LayerKind,
    MixerKind,
)
from crisp_jax.models.mlp import ACTIVATIONS

Config = Mapping[str, Any]
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
SLIDING, FULL = "sliding_attention", "full_attention"
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
)


def standard(
    config: Config,
    *,
    mixer_of: Callable[[int, str], MixerKind] | None = None,
    layer_types: Collection[str] = (SLIDING, FULL),
    activations: Collection[str] = ACTIVATIONS.keys(),
    **features: Any,
) -> Architecture:
    """Returns the architecture of a Llama-like config, with a family's own `features`.

    `mixer_of` is given each layer's index and type. By default each has `attention_kind`'s.

    Raises:
        NotImplementedError: for a feature that we don't implement.
    """
    for key in _SIZES:
        if not config[key] > 0:
            raise ValueError(f"{key} is {config[key]}")
    if config.get("quantization_config"):
        raise NotImplementedError("quantised weights")
    if config["hidden_act"] not in activations:
        raise NotImplementedError(f"the activation {config['hidden_act']}")
    types = config.get("layer_types") or [SLIDING] * config["num_hidden_layers"]
    if other := set(types) - set(layer_types):
        raise NotImplementedError(f"layers of the type {min(other)}")
    mixer_of = mixer_of or (lambda _, layer_type: attention_kind(config, layer_type))
    mixers = itertools.starmap(mixer_of, enumerate(types))
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        norm_eps=config["rms_norm_eps"],
        tied=config["tie_word_embeddings"],
        kinds=tuple(LayerKind(mixer, config["intermediate_size"]) for mixer in mixers),
        context=_context(config),
        activation=config["hidden_act"],
        **features,
    )


def attention_kind(
    config: Config, layer_type: str, *, cap: float = 0.0, rotated_share: float = 1.0, **more: Any
) -> AttentionKind:
    """Returns the attention of a layer of that type, whose RoPE covers a share of each head."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # Llama has no window, whatever a stray key says.
    window = (config["model_type"] != "llama" and config.get("sliding_window")) or 0
    rope = config["rope_parameters"]
    frequencies, scale = _rope(rope.get(layer_type, rope), int(head_size * rotated_share))
    return AttentionKind(
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        spec=AttentionSpec(window if layer_type == SLIDING else 0, cap),
        **more,
    )


def require(config: Config, values: Mapping[str, Any]) -> None:
    """Refuses another value for keys that published configs state, and transformers assumes."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise NotImplementedError(f"{key}={config[key]}")


def _context(config: Config) -> int:
    """Returns the context length. Qwen turns YaRN on without raising max_position_embeddings."""
    rope, stated = config["rope_parameters"], config["max_position_embeddings"]
    if rope.get("rope_type") != "yarn":
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def _rope(rope: Mapping[str, Any], head_size: int) -> tuple[np.ndarray, float]:
    """Returns RoPE's frequencies, and the factor that scales its sines and cosines."""
    if rope["rope_type"] not in _ROPE_TYPES:
        raise NotImplementedError(f"{rope['rope_type']} rope scaling")
    index = np.arange(head_size // 2)
    frequencies = float(rope["rope_theta"]) ** (-2 * index / head_size)
    if rope["rope_type"] == "default":
        return frequencies, 1.0
    if rope["rope_type"] == "proportional":  # Only the fastest pairs turn.
        turning = int(rope.get("partial_rotary_factor", 1.0) * head_size // 2)
        return frequencies * (index < turning) / rope.get("factor", 1.0), 1.0
    # Scaling divides frequencies by `factor`. `slowed`, from 0 to 1, says how fully for each.
    factor, scale = rope["factor"], 1.0
    slowed = np.ones_like(frequencies)
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])
    elif rope["rope_type"] == "yarn":
        turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
        periods = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        first, last = head_size / 2 * np.log(periods) / math.log(rope["rope_theta"])
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        slowed = np.interp(index, [max(first, 0), min(last, head_size - 1)], [0, 1])
        scale = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return frequencies * (1 - slowed + slowed / factor), scale
