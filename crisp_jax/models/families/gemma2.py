"""Gemma 2: a sliding window in every other layer, soft caps, and four norms per layer."""

from typing import Any

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.families.standard import Config, attention_kind, standard

NAME = "Gemma2"
KEYS = {
    *("hidden_activation", "query_pre_attn_scalar", "sliding_window"),
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
}


def architecture(config: Config, **more: Any) -> Architecture:
    if config["use_bidirectional_attention"]:
        raise NotImplementedError("bidirectional attention")
    cap = config["attn_logit_softcapping"] or 0.0
    scale = (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5
    return standard(
        {**config, "hidden_act": config["hidden_activation"]},
        mixer_of=lambda _, name: attention_kind(config, name, cap=cap, query_scale=scale),
        logit_cap=config["final_logit_softcapping"] or 0.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        norm_offset=1.0,
        output_norms=True,
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
        **more,
    )
