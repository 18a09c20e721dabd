"""Losses on preference pairs: Bradley–Terry for a reward model, and DPO for a policy."""

import jax
from jaxtyping import Array, ArrayLike, Float

from crisp_jax.models.heads import rewards_by_head
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Microbatch
from crisp_jax.statistics.metrics import Mean


def bradley_terry_loss(
    model: Model, batch: Microbatch, *, margin: ArrayLike = 0.0, centring: ArrayLike = 0.0
) -> dict[str, Mean]:
    """Returns the mean over pairs of -log σ(s_chosen - s_rejected), and the pair accuracy.

    Args:
        model: a reward model.
        batch: of groups with the target "pairs". With the target "gap" too, a pair's margin is
            multiplied by its gap.
        margin: is taken from the difference of the scores.
        centring: the weight of a penalty on (s_chosen + s_rejected)², which keeps scores near 0.
    """
    scores = rewards_by_head(model.classify(batch.pack))
    chosen, rejected = batch.pairs(scores if batch.targets["pairs"].ndim > 3 else scores[..., 0])
    losses = -jax.nn.log_sigmoid(chosen - rejected - margin * batch.targets.get("gap", 1.0))
    losses += centring * (chosen + rejected) ** 2
    return _pair_means(losses, chosen > rejected, batch)


def dpo_loss(model: Model, batch: Microbatch, *, beta: ArrayLike = 0.1) -> dict[str, Mean]:
    """Returns Bradley–Terry on the reward β (log π - log π_ref), from Rafailov et al. (2023).

    Args:
        model: the policy.
        batch: of groups with the target "pairs". The reference's log-probabilities are the target
            "reference": from `PackedBatch.with_log_probs`, or as one sum for each response.
        beta: scales the log-ratio.
    """
    log_ratios = batch.pack.totals(batch.log_probs(model) - batch.targets["reference"])
    chosen, rejected = batch.pairs(log_ratios * beta)
    return _pair_means(-jax.nn.log_sigmoid(chosen - rejected), chosen > rejected, batch)


def _pair_means(
    losses: Float[Array, "N T J *H"], wins: Array, batch: Microbatch
) -> dict[str, Mean]:
    counts = batch.targets["pairs"]
    return {"loss": Mean.of(losses, counts), "pair_accuracy": Mean.of(wins, counts)}
