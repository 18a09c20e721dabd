"""The paper's main table: three policies, untrained and under each of four rewards."""

from ml_collections import ConfigDict

from crisp_configs import load_config

_POLICIES = {
    "qwen3_4b": "Qwen/Qwen3-4B",
    "qwen3_8b": "Qwen/Qwen3-8B",
    "r1_7b": "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B",
}
_ALONE = {"rewards": ("rm",)}
# The paper gives no schedule. Ours moves the weight from manners to culture.
_CUSIR = "judge:cultural=0.2..0.6", "judge:social=0.4..0.2", "judge:politeness=0.4..0.2"
_REWARDS = {
    "base": {"stages": ("eval",), "eval": {"models": ("policy=base",)}},
    "cusir": {"grpo": {"rewards": _CUSIR}},
    "skywork": {"grpo": _ALONE | {"reward_model": "Skywork/Skywork-Reward-V2-Qwen3-4B"}},
    "crisp": {"grpo": _ALONE},
    "crisp_ngs": {},
}
_FIGURES = (
    ("NormCompass", "normcompass.policy.score"),
    ("CultureForest", "cultureforest.policy.score"),
    ("CulShield", "culshield.policy.accuracy_end_to_end"),
)
_TABLE_5 = (
    ("qwen3_4b", "base", 3.27, 56.18, 0.7307),
    ("qwen3_4b", "cusir", 3.08, 24.52, 0.6953),
    ("qwen3_4b", "skywork", 3.52, 23.96, 0.7666),
    ("qwen3_4b", "crisp", 3.69, 57.60, 0.8019),
    ("qwen3_4b", "crisp_ngs", 3.86, 60.28, 0.7791),
    ("qwen3_8b", "base", 3.71, 60.07, 0.6959),
    ("qwen3_8b", "cusir", 3.59, 26.13, 0.6786),
    ("qwen3_8b", "skywork", 3.60, 29.39, 0.7242),
    ("qwen3_8b", "crisp", 3.95, 60.08, 0.7409),
    ("qwen3_8b", "crisp_ngs", 4.01, 58.75, 0.7441),
    ("r1_7b", "base", 2.29, 39.93, 0.5583),
    ("r1_7b", "cusir", 2.16, 20.99, 0.5343),
    ("r1_7b", "skywork", 2.77, 31.92, 0.6177),
    ("r1_7b", "crisp", 3.02, 51.79, 0.6047),
    ("r1_7b", "crisp_ngs", 3.09, 53.72, 0.5724),
)


def get_config() -> ConfigDict:
    config = load_config("paper_grpo_qwen3_4b").unlock()
    config.eval.update(models=("policy",), names=("normcompass", "cultureforest", "culshield"))
    config.checkpoint.snapshot_every = 0
    policies = {name: {"policy": {"model": model}} for name, model in _POLICIES.items()}
    config.sweep = {
        "variants": {"policy": policies, "reward": _REWARDS},
        "seeds": (0,),
        "figures": _FIGURES,
        "published": _TABLE_5,
    }
    return config
