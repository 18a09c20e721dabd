"""Qwen3.5 with a mixture of experts, and a shared expert, in every layer."""

import dataclasses

from crisp_jax.models.architecture import Architecture, Experts
from crisp_jax.models.families import qwen3_5_text
from crisp_jax.models.families.standard import Config

NAME = "Qwen3_5Moe"
NEEDS_TRANSFORMERS_5 = True
KEYS = qwen3_5_text.KEYS | {
    *("num_experts", "num_experts_per_tok"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
}
ROPE_KEYS = qwen3_5_text.ROPE_KEYS


def architecture(config: Config) -> Architecture:
    shared = config["shared_expert_intermediate_size"]
    arch = qwen3_5_text.architecture({**config, "intermediate_size": shared})
    experts = Experts(
        count=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
    )
    kinds = tuple(dataclasses.replace(kind, has_experts=True) for kind in arch.kinds)
    return dataclasses.replace(arch, kinds=kinds, experts=experts)
