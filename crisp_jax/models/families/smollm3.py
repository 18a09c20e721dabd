"""SmolLM3, in which some layers have no rotary embedding."""

import dataclasses

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.families import llama
from crisp_jax.models.families.standard import Config

NAME = "SmolLM3"
KEYS = {
    *("hidden_act", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("no_rope_layers", "no_rope_layer_interval"),
}


def architecture(config: Config) -> Architecture:
    arch = llama.architecture(config)
    kinds = [
        kind if has_rope else kind.with_mixer(mixer.without_rope())
        for kind, mixer, has_rope in zip(
            arch.kinds, arch.attention_kinds, config["no_rope_layers"], strict=False
        )
    ]
    return dataclasses.replace(arch, kinds=tuple(kinds))
