"""Enough of some models' configs that a plan for them downloads nothing."""

from typing import Any


def _shape(family: str, vocab: int, sizes: tuple[int, ...], *, tied: bool) -> dict[str, Any]:
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    fixed = {
        "model_type": family,
        "vocab_size": vocab,
        "head_dim": 128,
        "tie_word_embeddings": tied,
    }
    return fixed | dict(zip(keys.split(), sizes, strict=True))


SHAPES = {
    "Qwen/Qwen3-0.6B": _shape("qwen3", 151936, (1024, 3072, 28, 16, 8), tied=True),
    "Qwen/Qwen3-4B": _shape("qwen3", 151936, (2560, 9728, 36, 32, 8), tied=True),
    "Qwen/Qwen3-8B": _shape("qwen3", 151936, (4096, 12288, 36, 32, 8), tied=False),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": _shape(
        "qwen2", 152064, (3584, 18944, 28, 28, 4), tied=False
    ),
}
SHAPES["Qwen/Qwen3-30B-A3B"] = _shape("qwen3_moe", 151936, (2048, 6144, 48, 32, 4), tied=False)
SHAPES["Skywork/Skywork-Reward-Gemma-2-27B-v0.2"] = _shape(
    "gemma2", 256000, (4608, 36864, 46, 32, 16), tied=True
)
SHAPES["CohereLabs/c4ai-command-r7b-12-2024"] = _shape(
    "cohere2", 256000, (4096, 14336, 32, 32, 8), tied=True
)
SHAPES["CohereLabs/c4ai-command-a-03-2025"] = _shape(
    "cohere2", 256000, (12288, 36864, 64, 96, 8), tied=True
)
SHAPES["CohereLabs/tiny-aya-global"] = _shape(
    "cohere2", 262144, (2048, 11008, 36, 16, 4), tied=True
)
SHAPES["swiss-ai/Apertus-8B-Instruct-2509"] = _shape(
    "apertus", 131072, (4096, 21504, 32, 32, 8), tied=False
)
SHAPES["swiss-ai/Apertus-70B-Instruct-2509"] = _shape(
    "apertus", 131072, (8192, 43008, 80, 64, 8), tied=False
)


def _qwen3_5(sizes: tuple[int, ...], value_heads: int, *, tied: bool) -> dict[str, Any]:
    more = {"head_dim": 256, "linear_num_value_heads": value_heads}
    return _shape("qwen3_5_text", 248320, sizes, tied=tied) | more


def _gemma4(sizes: tuple[int, ...], period: int = 6, **more: Any) -> dict[str, Any]:
    pattern = ["sliding_attention"] * (period - 1) + ["full_attention"]
    own = {"head_dim": 256, "final_logit_softcapping": 30.0, "sliding_window": 512}
    own |= {"layer_types": pattern * (sizes[2] // period)}  # type: ignore[dict-item]
    return _shape("gemma4_text", 262144, sizes, tied=True) | own | more


_LARGE_GEMMA = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_QWEN_EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
SHAPES |= {
    "Qwen/Qwen3.5-0.8B": _qwen3_5((1024, 3584, 24, 8, 2), 16, tied=True),
    "Qwen/Qwen3.5-2B": _qwen3_5((2048, 6144, 24, 8, 2), 16, tied=True),
    "Qwen/Qwen3.5-4B": _qwen3_5((2560, 9216, 32, 16, 4), 32, tied=True),
    "Qwen/Qwen3.5-9B": _qwen3_5((4096, 12288, 32, 16, 4), 32, tied=False),
    "Qwen/Qwen3.5-27B": _qwen3_5((5120, 17408, 64, 24, 4), 48, tied=False),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5((2048, 512, 40, 16, 2), 32, tied=False) | _QWEN_EXPERTS,
    "Qwen/Qwen3.5-122B-A10B": _qwen3_5((3072, 1024, 48, 32, 2), 64, tied=False)
    | _QWEN_EXPERTS
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "google/gemma-4-E2B-it": _gemma4(
        (1536, 6144, 35, 8, 1), 5, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "google/gemma-4-E4B-it": _gemma4((2560, 10240, 42, 8, 2), num_kv_shared_layers=18),
    "google/gemma-4-12B-it": _gemma4((3840, 15360, 48, 16, 8), num_global_key_value_heads=1)
    | _LARGE_GEMMA
    | {"model_type": "gemma4_unified_text"},
    "google/gemma-4-31B-it": _gemma4((5376, 21504, 60, 32, 16), num_global_key_value_heads=4)
    | _LARGE_GEMMA,
    "google/gemma-4-26B-A4B-it": _gemma4((2816, 2112, 30, 16, 8), num_global_key_value_heads=2)
    | _LARGE_GEMMA
    | {
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}
SHAPES["Qwen/Qwen3.6-27B"] = SHAPES["Qwen/Qwen3.5-27B"]
SHAPES["Qwen/Qwen3.6-35B-A3B"] = SHAPES["Qwen/Qwen3.5-35B-A3B"]
SHAPES["Skywork/Skywork-Reward-V2-Qwen3-4B"] = SHAPES["Qwen/Qwen3-4B"]
