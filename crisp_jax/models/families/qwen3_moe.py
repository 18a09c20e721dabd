"""Qwen3 with a mixture of experts in every layer, or in some."""

import dataclasses

from crisp_jax.models.architecture import Architecture, Experts
from crisp_jax.models.families import qwen3
from crisp_jax.models.families.standard import Config

NAME = "Qwen3Moe"
STORES_EXPERTS_APART = True
KEYS = qwen3.KEYS | {
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
}


def architecture(config: Config) -> Architecture:
    arch, step = qwen3.architecture(config), config["decoder_sparse_step"]
    kinds = [
        kind
        if i in (config["mlp_only_layers"] or ()) or (i + 1) % step
        else dataclasses.replace(kind, mlp_width=0, has_experts=True)
        for i, kind in enumerate(arch.kinds)
    ]
    experts = Experts(
        count=config.get("num_local_experts") or config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        rescales=config["norm_topk_prob"],
    )
    return dataclasses.replace(arch, kinds=tuple(kinds), experts=experts)
