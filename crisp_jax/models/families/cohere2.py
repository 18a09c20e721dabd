"""Cohere2: LayerNorm, attention beside the MLP, and an interleaved RoPE in sliding layers only."""

from crisp_jax.models.architecture import Architecture, AttentionKind
from crisp_jax.models.families.standard import Config, attention_kind, require, standard

NAME = "Cohere2"
# Published configs state these, which transformers takes for granted.
_ALWAYS = {
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "use_gated_activation": True,
    "use_parallel_block": True,
}
KEYS = {
    *("hidden_act", "layer_norm_eps", "logit_scale", "sliding_window", "sliding_window_pattern"),
    *("layer_switch", "use_embedding_sharing", "use_parallel_embedding", *_ALWAYS),
}


def architecture(config: Config) -> Architecture:
    require(config, _ALWAYS | {"use_embedding_sharing": config["tie_word_embeddings"]})

    def mixer_of(_: int, layer_type: str) -> AttentionKind:
        kind = attention_kind(config, layer_type)
        return kind if kind.spec.window else kind.without_rope()

    return standard(
        {**config, "rms_norm_eps": config["layer_norm_eps"]},
        mixer_of=mixer_of,
        rope_is_interleaved=True,
        centred_norms=True,
        norm_names=("input_layernorm",),
        logit_scale=config["logit_scale"],
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
    )
