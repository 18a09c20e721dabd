"""Gemma 4's language model, whose full layers have wider heads than its sliding ones.

The small models' upper layers read lower ones' keys, and each layer has an embedding of its own.
"""

import dataclasses

from crisp_jax.models.architecture import Architecture, AttentionKind, Experts
from crisp_jax.models.families.standard import FULL, Config, attention_kind, require, standard

NAME = "Gemma4"
NEEDS_TRANSFORMERS_5 = True
KEYS = {
    *("hidden_activation", "sliding_window", "final_logit_softcapping", "attention_k_eq_v"),
    *("per_layer_config", "global_head_dim", "num_global_key_value_heads"),
    *("num_kv_shared_layers", "use_double_wide_mlp", "use_bidirectional_attention"),
    *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
    *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
}


def architecture(config: Config) -> Architecture:
    if config["use_bidirectional_attention"] == "all":
        raise NotImplementedError("bidirectional attention")
    if narrow := config.get("hidden_size_per_layer_input") or 0:
        require(config, {"vocab_size_per_layer_input": config["vocab_size"]})
    own_keys = {int(i): keys for i, keys in (config.get("per_layer_config") or {}).items()}
    if other := set().union(*own_keys.values()) - {"head_dim", "num_key_value_heads"}:
        raise NotImplementedError(f"a {min(other)} that differs by layer")
    types = config["layer_types"]
    with_keys = len(types) - config["num_kv_shared_layers"]
    lenders = {layer_type: i for i, layer_type in enumerate(types[:with_keys])}

    def mixer_of(i: int, layer_type: str) -> AttentionKind:
        own = {**config, **own_keys.get(i, {})}
        return attention_kind(
            own,
            layer_type,
            query_scale=own["head_dim"] ** 0.5,
            keys_from=lenders[layer_type] if i >= with_keys else None,
            has_values=not (config["attention_k_eq_v"] and layer_type == FULL),
        )

    arch = standard(
        {**config, "hidden_act": config["hidden_activation"]},
        mixer_of=mixer_of,
        logit_cap=config["final_logit_softcapping"] or 0.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        per_layer_width=narrow,
        output_norms=True,
        qk_norm=True,
        value_norm=True,
        layer_scalars=True,
        qkv_bias=config["attention_bias"],
        out_bias=config["attention_bias"],
        experts=_experts(config),
    )
    kinds = [
        dataclasses.replace(
            kind,
            mlp_width=kind.mlp_width
            * (2 if config["use_double_wide_mlp"] and i >= with_keys else 1),
            has_experts=arch.experts is not None,
        )
        for i, kind in enumerate(arch.kinds)
    ]
    return dataclasses.replace(arch, kinds=tuple(kinds))


def cut(config: Config, layers: int) -> Config:
    """Returns the keys that change in a model of only the lowest `layers`."""
    if config["layer_types"][layers - 1] != FULL:
        ends = [str(i + 1) for i, name in enumerate(config["layer_types"]) if name == FULL]
        raise ValueError(f"it must end with full attention, after {' or '.join(ends)} layers")
    dropped = config["num_hidden_layers"] - layers
    own_keys = config.get("per_layer_config") or {}
    return {
        "num_kv_shared_layers": max(config["num_kv_shared_layers"] - dropped, 0),
        "per_layer_config": {i: keys for i, keys in own_keys.items() if int(i) < layers},
    }


def _experts(config: Config) -> Experts | None:
    if not config.get("enable_moe_block"):
        return None
    return Experts(
        count=int(config["num_experts"]),
        chosen=int(config["top_k_experts"]),
        width=int(config["moe_intermediate_size"]),
        has_own_norms=True,
    )
