"""Three objectives, with and without dynamic sampling, on three seeds, in the planted world."""

from ml_collections import ConfigDict

from crisp_configs import load_config


def get_config() -> ConfigDict:
    config = load_config("planted").unlock()
    config.eval.names = ("pairs",)
    # The objectives differ only once the policy has moved, so a rollout gives two updates.
    config.grpo.update(minibatch_size=8, responses=16 * 8 * 50, eval_every=0)
    config.grpo.update(signal_threshold=0.1, max_refills=2)
    axes = {"objective": ("grpo", "gspo", "cispo"), "dynamic_sampling": (False, True)}
    config.sweep = {
        "grid": {"grpo": axes},
        "seeds": (0, 1, 2),
        "baseline": "grpo, no dynamic_sampling",
        "figures": (
            ("Norms kept", "policy.compliance_after"),
            ("Grounded", "policy.grounding_after"),
        ),
    }
    return config
