"""λ × batch size × three seeds in the planted world. With LoRA, all 18 trials train together."""

from ml_collections import ConfigDict

from crisp_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("planted").unlock()
    config.stages = ("rm", "ngs", "sft", "calibrate", "grpo")
    config.grpo.update(lora_rank=8, learning_rate=1e-3, responses=16 * 8 * 50, eval_every=0)
    config.sweep = {
        "grid": {"grpo": {"rewards": {"ngs": (0.0, 0.2, 1.0)}, "batch_size": (8, 32)}},
        "seeds": (0, 1, 2),
        "figures": (
            ("Norms kept", "policy.compliance_after"),
            ("Grounded", "policy.grounding_after"),
        ),
    }
    return config
