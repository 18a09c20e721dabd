"""The GRPO loss (Shao et al., 2024), GSPO, CISPO, and four ways to normalise them.

The reference and the updated policy each truncate their own logits by top-k and top-p. A sampled
token that falls outside their cut keeps its probability relative to the tokens inside.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Microbatch
from crisp_jax.statistics.metrics import Mean
from data_gen.common.errors import check_choice

Totals = Callable[[Array], Array]  # Gives each token the sum over its response.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoOptions:
    """The variant of `grpo_loss`. Each one is compiled apart.

    Attributes:
        objective: "grpo", "gspo" (one ratio for a whole response) or "cispo" (a clipped token
            keeps its gradient).
        clip_low, clip_high: how far the ratio may go below and above 1.
        normalisation: "token" takes the mean over all tokens (DAPO), "sequence" the mean of the
            responses' own means (GRPO), "prompt" the mean of the groups' own means (ScaleRL), and
            "constant" divides by the length limit (Dr. GRPO).
        importance_cap: above 0, each token is weighted by π_old / π_sampler, up to this.
    """

    objective: str = "grpo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    normalisation: str = "token"
    importance_cap: float = 0.0

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, ("grpo", "gspo", "cispo"))
        ways = "token", "sequence", "prompt", "constant"
        check_choice("normalisation", self.normalisation, ways)


def grpo_loss(
    model: Model,
    batch: Microbatch,
    advantages: Float[Array, "B G"],
    *,
    kl_weight: ArrayLike | None = None,
    entropy_weight: ArrayLike | None = None,
    teacher: Float[Array, "B G R"] | None = None,
    distill_weight: ArrayLike = 1.0,
    copies: Float[Array, "B G"] | None = None,
    options: GrpoOptions | None = None,
) -> dict[str, Mean]:
    """Returns GRPO's loss over the tokens that the policy chose, with its usual metrics.

    Args:
        model: the policy.
        batch: of a rollout. `PackedBatch.with_log_probs` can add two targets: "reference", for
            the KL term, and "old", if the rollout is used for more than one update.
        advantages: one for each response.
        kl_weight: β, the weight of the KL divergence from the reference.
        entropy_weight: of a bonus for each token's entropy.
        teacher: from `Teacher.log_probs`. It adds on-policy distillation: the KL divergence from
            the teacher, estimated at the sampled tokens. With no advantages that is the whole loss.
        distill_weight: the weight of that divergence.
        copies: how many equal responses each one stands for, from `trim_rollout`.
        options: by default, GRPO's clipped ratio, and a mean over all tokens.
    """
    completions, options = batch.completions, options or GrpoOptions()
    if completions is None:
        raise ValueError("grpo_loss needs a Rollout, and was given fixed groups.")
    if advantages.shape != completions.ended.shape:
        raise ValueError(
            f"The rollout has {completions.ended.shape} responses, but the advantages have the "
            f"shape {advantages.shape}."
        )
    if teacher is not None and teacher.shape != completions.sampled.shape:
        raise ValueError(f"The teacher's log-probabilities must be {completions.sampled.shape}.")
    if kl_weight is not None and "reference" not in batch.targets:
        raise ValueError(
            "kl_weight needs a reference. In place of the rollout, give the trainer "
            "trainer.pack(rollout).with_log_probs(reference=model)."
        )
    log_probs, entropy = batch.log_probs_and_entropy(model)
    targets = TokenTargets(
        advantages=batch.read(advantages),
        shares=batch.read(token_shares(completions.sampled, options.normalisation)),
        mask=batch.mask,
        sampler=batch.read(completions.log_probs),
        old=batch.targets.get("old"),
        reference=batch.targets.get("reference"),
        copies=1 if copies is None else batch.read(copies),
        teacher=None if teacher is None else batch.read(teacher),
    )
    means = policy_loss(
        log_probs,
        targets,
        0.0 if kl_weight is None else kl_weight,
        options,
        totals=batch.pack.totals,
        bonus=0.0 if entropy_weight is None else entropy_weight * entropy,
        distill_weight=distill_weight,
    )
    return means | {"entropy": Mean.of(entropy, targets.mask * targets.copies)}


class TokenTargets(NamedTuple):
    """What `policy_loss` knows of each token. None of it has a gradient."""

    advantages: Float[Array, "*tokens"]
    shares: Float[Array, "*tokens"]  # From `token_shares`.
    mask: Bool[Array, "*tokens"]  # The tokens that the policy itself chose.
    sampler: Float[Array, "*tokens"]  # The log-probabilities that they were drawn with.
    old: Float[Array, "*tokens"] | None  # Before the first update. None means the model's own.
    reference: Float[Array, "*tokens"] | None
    copies: ArrayLike = 1  # How many equal responses it stands for.
    teacher: Float[Array, "*tokens"] | None = None


def policy_loss(
    log_probs: Float[Array, "*tokens"],
    targets: TokenTargets,
    kl_weight: ArrayLike,
    options: GrpoOptions,
    *,
    totals: Totals = lambda x: x.sum(-1, keepdims=True),
    bonus: ArrayLike = 0.0,
    distill_weight: ArrayLike = 1.0,
) -> dict[str, Mean]:
    """loss = -mean[gain + bonus - ρ (β KL(π ‖ π_ref) + γ KL(π ‖ π_teacher))].

    The objective gives the gain from A and ρ = π / π_old, and γ is `distill_weight`.
    """
    mask, advantages, counts = targets.mask, targets.advantages, targets.mask * targets.copies

    def chosen(x: Array) -> Array:
        return jnp.where(mask, x, 0)  # Before any exp: padding could overflow, and spoil gradients.

    log_probs = chosen(log_probs)
    old = jax.lax.stop_gradient(log_probs) if targets.old is None else chosen(targets.old)
    log_ratio = log_probs - old
    if options.objective == "gspo":
        log_ratio = sequence_log_ratio(log_ratio, mask, totals)
    if options.objective == "cispo":
        gains, is_clipped = cispo_gain(log_probs, log_ratio, advantages, options)
    else:
        gains, is_clipped = clipped_gain(log_ratio, advantages, options)
    gap = old - chosen(targets.sampler)
    if options.importance_cap:
        gains *= jnp.minimum(jnp.exp(gap), options.importance_cap)
    losses = -(gains + bonus)
    means = {
        "clip_share": Mean.of(is_clipped, counts),
        "sampler_gap": Mean.of(abs(gap), counts),
    }
    if targets.reference is not None:
        kl = weighted_kl(log_probs, old, chosen(targets.reference))
        losses += kl_weight * kl
        means["kl"] = Mean.of(kl, counts)
    if targets.teacher is not None:
        kl = sampled_kl(log_probs, old, chosen(targets.teacher))
        losses += distill_weight * kl
        means["teacher_kl"] = Mean.of(kl, counts)
    return means | {"loss": Mean(jnp.sum(chosen(losses) * targets.shares * targets.copies))}


def weighted_kl(log_probs: Array, old: Array, reference: Array) -> Array:
    """ρ (exp(d) - d - 1), with d = log π_ref - log π and ρ = π / π_old (DeepSeek-AI, 2025).

    Its gradient in log π is -ρ d, whose mean is the gradient of KL(π ‖ π_ref). The product is
    multiplied out, since for a large d two terms in exp(d) would cancel only to their rounding.
    """
    log_ratio, d = log_probs - old, reference - log_probs
    return jnp.expm1(reference - old) - jnp.expm1(log_ratio) - jnp.exp(log_ratio) * d


def sampled_kl(log_probs: Array, old: Array, teacher: Array) -> Array:
    """ρ (log π - log π_teacher) - (ρ - 1), whose mean is KL(π ‖ π_teacher).

    It has the gradient of `weighted_kl`. That one's value grows as π_teacher / π, which for a
    teacher who knows more is huge at just the tokens that matter.
    """
    log_ratio = log_probs - old
    return jnp.exp(log_ratio) * (log_probs - teacher) - jnp.expm1(log_ratio)


def clipped_gain(log_ratio: Array, advantages: Array, options: GrpoOptions) -> tuple[Array, Array]:
    """min(ρ A, clip(ρ, 1 - ε_low, 1 + ε_high) A), and where the clip binds."""
    plain = jnp.exp(log_ratio) * advantages
    clipped = jnp.clip(jnp.exp(log_ratio), 1 - options.clip_low, 1 + options.clip_high) * advantages
    return jnp.where(clipped < plain, clipped, plain), clipped < plain


def sequence_log_ratio(log_ratio: Array, mask: Array, totals: Totals) -> Array:
    """Returns GSPO's log-ratio (Zheng et al., 2025): for each token, its response's mean."""
    return totals(log_ratio) / jnp.maximum(totals(mask.astype(log_ratio.dtype)), 1)


def cispo_gain(
    log_probs: Array, log_ratio: Array, advantages: Array, options: GrpoOptions
) -> tuple[Array, Array]:
    """sg(min(ρ, 1 + ε_high)) A log π (MiniMax, 2025). A clipped token keeps its gradient."""
    ratio, most = jax.lax.stop_gradient(jnp.exp(log_ratio)), 1 + options.clip_high
    return jnp.minimum(ratio, most) * advantages * log_probs, ratio > most


def token_shares(mask: Bool[Array, "B G R"], how: str) -> Float[Array, "B G"]:
    """Returns what each token of a response counts for in the loss of one update.

    That gives the mean over tokens, over responses' or groups' own means, or over responses' sums
    divided by R. A response counts in the divisor even if its tokens are then never computed.
    """
    lengths = mask.sum(-1)
    if how == "token":
        return jnp.ones(lengths.shape) / jnp.maximum(lengths.sum(), 1)
    if how == "prompt":
        in_group = lengths.sum(-1, keepdims=True)
        return jnp.ones(lengths.shape) / jnp.maximum(in_group * (in_group > 0).sum(), 1)
    own = jnp.maximum(lengths, 1) if how == "sequence" else jnp.full(lengths.shape, mask.shape[-1])
    return 1 / own / jnp.maximum((lengths > 0).sum(), 1)
