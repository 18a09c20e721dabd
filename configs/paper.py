"""What the paper's configs share. It gives no hyperparameters; these are our choices."""

from ml_collections import ConfigDict

from crisp_jax import default_config


def scorer_config(backbone: str, stages: tuple[str, ...]) -> ConfigDict:
    """A fully fine-tuned reward model or NGS, laid out for 16 chips."""
    config = default_config()
    config.stages = stages
    config.mesh.tensor = 4  # Divides the query and key heads of every model above.
    for scorer in (config.rm, config.ngs):
        scorer.update(model=backbone, batch_size=32, micro_batch_size=4, max_response_length=2048)
    return config


def policy_config(policy: str, *, ngs: bool) -> ConfigDict:
    """GRPO against 4B scorers, laid out for 64 chips. `crisp run` trains the scorers first."""
    scorers = ("rm", "ngs") if ngs else ("rm",)
    config = scorer_config("Qwen/Qwen3-4B", (*scorers, "calibrate", "grpo", "eval"))
    config.rm.micro_batch_size = config.ngs.micro_batch_size = 16
    config.policy.model = policy
    config.grpo.update(
        ngs_weight=0.1 if ngs else 0.0, micro_batch_size=16, score_micro_batch_size=16
    )
    config.grpo.rollout_micro_batch_size = 64
    config.checkpoint.update(every=10, snapshot_every=32)
    return config
