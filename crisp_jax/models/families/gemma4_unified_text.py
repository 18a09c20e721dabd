"""The language model of Gemma 4 12B, which has neither experts nor per-layer embeddings."""

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.families import gemma4_text
from crisp_jax.models.families.standard import Config, require

NAME = "Gemma4Unified"
NEEDS_TRANSFORMERS_5 = True
KEYS = gemma4_text.KEYS
cut = gemma4_text.cut


def architecture(config: Config) -> Architecture:
    require(config, {"hidden_size_per_layer_input": 0, "enable_moe_block": False})
    return gemma4_text.architecture(config)
