"""Finds the keys of a config.json that we don't implement, so that none is ignored in silence.

The lists are our own, since a newer transformers may add a key that we don't implement.
"""

from collections.abc import Mapping
from typing import Any

from crisp_jax.models.families import family
from crisp_jax.models.families.standard import Config

_READ = {
    *("model_type", "architectures", "id2label", "num_labels", "pad_token_id", "eos_token_id"),
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings"),
    *("max_position_embeddings", "original_max_position_embeddings", "layer_types"),
    *("rope_parameters", "rope_scaling", "rope_theta", "quantization_config"),
    # A bias that a family lacks is refused if the weights hold one, and is zero otherwise.
    *("attention_bias", "mlp_bias", "qkv_bias"),
}
_STANDARD_FAMILY = {"hidden_act", "sliding_window"}
# Settings of transformers' `generate`, which older configs hold too.
SAMPLING_KEYS = frozenset(
    {
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "top_h"),
        *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "no_repeat_ngram_size"),
        *("max_length", "max_new_tokens", "num_return_sequences", "num_beams", "num_beam_groups"),
        *("length_penalty", "early_stopping", "diversity_penalty", "penalty_alpha"),
    }
)
TOKEN_RULES = frozenset(
    {
        *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
        *("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"),
        *("stop_strings", "min_length", "min_new_tokens", "exponential_decay_length_penalty"),
        *("token_healing", "guidance_scale", "watermarking_config", "dola_layers"),
    }
)
# These say how a model was trained, or is stored or served. None changes what it computes.
_INERT = {
    *("dtype", "torch_dtype", "use_bfloat16", "transformers_version", "transformers.js_config"),
    *("name_or_path", "model_name", "tokenizer_class", "unsloth_fixed", "unsloth_version"),
    "unsloth_fixed_mtp",
    *("initializer_range", "pretraining_tp", "gradient_checkpointing", "finetuning_task"),
    *("attention_dropout", "router_aux_loss_coef", "output_router_logits", "label2id"),
    *("use_cache", "cache_implementation", "attn_implementation", "use_flash_attention_2"),
    *("return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("bos_token_id", "unk_token_id", "sep_token_id", "is_llama_config", "is_decoder"),
    *("seq_length", "max_sequence_length", "model_max_length", "tokenizer_padding_side"),
    *SAMPLING_KEYS,
}
_ROPE = {"rope_type", "rope_theta"}
_SCALED_ROPE = _ROPE | {"factor", "original_max_position_embeddings"}
_READ_BY_ROPE = {
    "default": _ROPE | {"original_max_position_embeddings"},
    "linear": _SCALED_ROPE,
    "llama3": _SCALED_ROPE | {"low_freq_factor", "high_freq_factor"},
    "proportional": _ROPE | {"factor", "partial_rotary_factor"},
    "yarn": _SCALED_ROPE | {"beta_fast", "beta_slow", "truncate", "attention_factor", "finetuned"},
}


def is_inert(key: str) -> bool:
    """Returns whether the key has no bearing on a model's outputs."""
    return key in _INERT or key.startswith("_")


def unimplemented_keys(stated: Config, resolved: Config) -> dict[str, Any]:
    """Returns the keys that ask for a feature that we don't implement, with their values.

    An unknown key is accepted if its value is null, false, zero or empty.

    Args:
        stated: what config.json holds.
        resolved: the same config with transformers' defaults filled in.
    """
    module = family(stated["model_type"])
    read = _READ | TOKEN_RULES | getattr(module, "KEYS", _STANDARD_FAMILY)
    rope = resolved["rope_parameters"]
    ropes = [own for own in rope.values() if isinstance(own, Mapping)] or [rope]
    unknown = {k: v for k, v in stated.items() if k not in read and not is_inert(k)}
    for own in ropes:
        of_rope = _READ_BY_ROPE[own["rope_type"]] | getattr(module, "ROPE_KEYS", set())
        unknown |= {k: v for k, v in own.items() if k not in of_rope}
    return {k: v for k, v in unknown.items() if not _is_harmless(k, v, resolved, ropes)}


def _is_harmless(key: str, value: Any, config: Config, ropes: list[Config]) -> bool:
    """Returns whether a key that we don't read only restates what we compute."""
    match key:
        case "is_causal":
            return value is not False
        case "partial_rotary_factor":
            return value in (None, 1)
        case "type":
            return value in [rope["rope_type"] for rope in ropes]
        case "rotary_emb_base":
            return value == ropes[0]["rope_theta"]
        case "hidden_act":
            return value in (None, config.get("hidden_activation"))
        case "sliding_window_size":
            return value in (None, config.get("sliding_window"))
        case "sliding_window":  # A window as wide as the context masks nothing.
            return not value or value >= config["max_position_embeddings"]
        case "max_window_layers":
            return not config.get("use_sliding_window")
        case "sliding_window_pattern":
            return value == 2 and config["model_type"] == "gemma2"
        case "use_qk_norm":
            return bool(value) == config["model_type"].startswith(("qwen3", "gemma3", "gemma4"))
        case "problem_type":  # We always apply a softmax to a head with two outputs.
            return value in (None, "single_label_classification") or len(config["id2label"]) != 2
        case "auto_map":  # A model's own code is never run.
            return not any(name.startswith("AutoModel") for name in value or ())
    return not value
