"""Qwen3.5's language model: Gated DeltaNet in three layers of four, and gated attention."""

from crisp_jax.models.architecture import Architecture, DeltaNetKind, MixerKind
from crisp_jax.models.families.standard import FULL, Config, attention_kind, require, standard

NAME = "Qwen3_5"
NEEDS_TRANSFORMERS_5 = True
CLASSIFIER = "Qwen3_5Text"
_ALWAYS = {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}
KEYS = {
    *("hidden_act", "full_attention_interval", "partial_rotary_factor", *_ALWAYS),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim"),
    *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),  # Of a draft head, left out.
}
# For text, the three positions of a multimodal RoPE are equal.
ROPE_KEYS = {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}


def architecture(config: Config) -> Architecture:
    require(config, _ALWAYS)
    recurrent = DeltaNetKind(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    if recurrent.value_heads % recurrent.key_heads:
        raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")

    def mixer_of(_: int, layer_type: str) -> MixerKind:
        share = config["rope_parameters"].get("partial_rotary_factor", 1.0)
        return (
            attention_kind(config, FULL, rotated_share=share) if layer_type == FULL else recurrent
        )

    return standard(
        config,
        mixer_of=mixer_of,
        layer_types=(FULL, "linear_attention"),
        activations=["silu"],
        qk_norm=True,
        attention_gate=True,
        norm_offset=1.0,
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
    )
