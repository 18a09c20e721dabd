"""The shape of a decoder, read from a transformers config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_gen.errors import InputError

FAMILIES = {"qwen3": "Qwen3", "qwen2": "Qwen2", "llama": "Llama"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that tells one supported decoder from another."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    rope_scale: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str = "the model") -> "Architecture":
        """Reads the contents of a config.json. `source` names it in errors."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in FAMILIES:
            raise InputError(
                f"{source} has the architecture {family!r}. Use a model of one of the supported "
                f"families: {', '.join(FAMILIES.values())}."
            )
        from transformers import AutoConfig  # Slow to import; it fills in the family's defaults.

        try:
            return cls._from_full(AutoConfig.for_model(**config).to_dict(), family, source)
        except InputError:
            raise
        except Exception as error:  # transformers raises many kinds for a bad value.
            raise InputError(
                f"{source} has a bad config.json ({type(error).__name__}: "
                f"{' '.join(str(error).split())[:200]}). Correct it, or download the model again."
            ) from error

    @classmethod
    def _from_full(cls, full: Mapping[str, Any], family: str, source: str) -> "Architecture":
        for key in _SIZES:
            if not full[key] > 0:
                raise ValueError(f"{key} is {full[key]}")
        rope = full["rope_parameters"]
        for feature, present in {
            "quantised weights": full.get("quantization_config"),
            "sliding-window attention": "sliding_attention" in (full.get("layer_types") or ()),
            f"the activation {full['hidden_act']}": full["hidden_act"] != "silu",
            f"{rope['rope_type']} rope scaling": rope["rope_type"] not in _ROPE_TYPES,
        }.items():
            if present:
                raise InputError(f"{source} uses {feature}. Use a variant without that.")
        head_size = full.get("head_dim") or full["hidden_size"] // full["num_attention_heads"]
        frequencies, scale = _rope(rope, head_size)
        return cls(
            vocab_size=full["vocab_size"],
            width=full["hidden_size"],
            mlp_width=full["intermediate_size"],
            layers=full["num_hidden_layers"],
            heads=full["num_attention_heads"],
            kv_heads=full["num_key_value_heads"],
            head_size=head_size,
            norm_eps=full["rms_norm_eps"],
            rope_frequencies=tuple(frequencies.tolist()),
            rope_scale=scale,
            qk_norm=family == "qwen3",
            qkv_bias=family == "qwen2" or full["attention_bias"],
            out_bias=family != "qwen2" and full["attention_bias"],
            mlp_bias=family == "llama" and full["mlp_bias"],
            tied=full["tie_word_embeddings"],
        )


def _rope(rope: Mapping[str, Any], head_size: int) -> tuple[np.ndarray, float]:
    """The rotary frequencies, and the scale of the rotation."""
    index = np.arange(head_size // 2)
    frequencies = float(rope["rope_theta"]) ** (-2 * index / head_size)
    if rope["rope_type"] == "default":
        return frequencies, 1.0
    # Each scaling slows some frequencies by `factor`; `slowed` says how fully.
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
