"""From a rollout to advantages: each term of the reward, and their weighted sum on the devices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from crisp_jax.config.rewards import CULTURE, REFUSED, UNREACHED
from crisp_jax.config.training import GrpoConfig
from crisp_jax.objectives.advantages import group_advantages
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.recipes.grpo.text_terms import TextTerms, terms_from_text
from crisp_jax.rewards.functions import TextReward
from crisp_jax.rewards.mixing import mix, overlong, penalise_invalid
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.sampling.rollout import Completions, Rollout
from crisp_jax.statistics.metrics import Mean, Metrics

_SATURATED = 0.49  # A calibrated reward this far from 0.5 barely tells responses apart.


class Rewards(NamedTuple):
    """A batch's rewards. The terms and the total mean nothing for an invalid response."""

    terms: dict[str, Float[Array, "B G"]]  # Each before its weight, and the reward model's "score".
    total: Float[Array, "B G"]
    valid: Bool[Array, "B G"]
    counted: Bool[Array, "B G"]  # False if its reward is unknown, through no fault of its own.
    ranked: Float[Array, "B G"]  # The total, with invalid responses put last.
    advantages: Float[Array, "B G"]
    has_signal: Bool[Array, " B"]  # Whether any response of the group has an advantage.


class ScoredRollout(NamedTuple):
    rollout: Rollout
    rewards: Rewards


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixingOptions:
    """The keys of `grpo` that the compiled mixing depends on."""

    invalid_margin: float
    invalid_penalty: float
    overlong_share: float
    advantage: str
    divide_by_std: bool
    signal_threshold: float
    is_saturation_logged: bool

    def advantages(
        self, ranked: Float[Array, "B G"], counted: Bool[Array, "B G"]
    ) -> Float[Array, "B G"]:
        return group_advantages(
            jnp.where(counted, ranked, jnp.nan),
            method=self.advantage,
            divide_by_std=self.divide_by_std,
            signal_threshold=self.signal_threshold,
        )


class RewardMix:
    """The reward that `grpo.rewards` describes. CRISP's own is r_culture + λ p_grounded.

    Args:
        grpo: has the terms, their weights, and the rules for invalid outputs and advantages.
        scorers: by the names of their terms.
        text_rewards: the LLM judges and the user's functions.
    """

    def __init__(
        self,
        grpo: GrpoConfig,
        scorers: Mapping[str, Scorer],
        text_rewards: Sequence[TextReward] = (),
    ) -> None:
        self.scorers, self._text_rewards, self._grpo = scorers, text_rewards, grpo
        calibration = scorers[CULTURE].calibration if CULTURE in scorers else None
        self.options = MixingOptions(
            invalid_margin=grpo.invalid_margin,
            invalid_penalty=grpo.invalid_penalty,
            overlong_share=grpo.overlong_share,
            advantage=grpo.advantage,
            divide_by_std=grpo.divide_by_std,
            signal_threshold=grpo.signal_threshold,
            is_saturation_logged=calibration is not None and calibration.method != "none",
        )

    def __call__(
        self, rollout: Rollout, *, progress: float = 1.0, retokenise: bool = False
    ) -> tuple[ScoredRollout, Metrics]:
        """Returns the rollout with its rewards, and each term's mean and spread.

        Args:
            rollout: from the sampler.
            progress: the share of the run that is done, for weights that follow a schedule.
            retokenise: as for `Scorer.score_rollout`.
        """
        scores = {
            name: scorer.score_rollout(
                rollout, reward_at=self._grpo.reward_at, retokenise=retokenise
            )
            for name, scorer in self.scorers.items()
        }
        from_text, metrics = terms_from_text(
            rollout, self._text_rewards, self._grpo, needs_validity=not scores
        )
        weights = dict.fromkeys(from_text.terms, 1.0)
        weights |= {term.name: term.weight(progress) for term in self._grpo.terms}
        rewards, means = _mix(
            {name: own.calibrated for name, own in scores.items()},
            scores[CULTURE].raw if CULTURE in scores else None,
            [own.valid for own in scores.values()],
            rollout.runtime.replicate(from_text),
            rollout.runtime.replicate(weights),
            rollout.completions,
            options=self.options,
            runtime=rollout.runtime,
        )
        metrics = sum((own.metrics for own in scores.values()), metrics + Metrics(means))
        return ScoredRollout(rollout, rewards), metrics

    def stays_on_devices(self, like: Rollout) -> bool:
        """Returns whether there are scorers, and each reads such a rollout's ids as they are."""
        return bool(self.scorers) and all(s.reads_ids_of(like) for s in self.scorers.values())


def failed_calls(figures: Mapping[str, float]) -> dict[str, float]:
    """Returns the counts of judges' failed calls that are among these figures."""
    return {name: figures[name] for name in (REFUSED, UNREACHED) if name in figures}


@jax.jit(static_argnames=("options", "runtime"))
def _mix(
    from_scorers: Mapping[str, Float[Array, "B G"]],
    raw_scores: Float[Array, "B G"] | None,
    valid_to_scorers: Sequence[Bool[Array, "B G"]],
    from_text: TextTerms,
    weights: Mapping[str, ArrayLike],
    completions: Completions,
    *,
    options: MixingOptions,
    runtime: Runtime,
) -> tuple[Rewards, dict[str, Mean]]:
    valid = jnp.stack([from_text.valid, *valid_to_scorers]).all(0)
    limit = completions.sampled.shape[-1]
    used = completions.responses.length / limit
    # In an episode, the environment's tokens take up room, but are not the policy's to shorten.
    own_share = used if from_text.own_tokens is None else from_text.own_tokens / limit
    built_in = {
        "length": -jnp.asarray(own_share),
        "overlong": overlong(used, options.overlong_share),
        "format": valid.astype(float),
    }
    terms = {name: jnp.asarray(x) for name, x in {**from_scorers, **from_text.terms}.items()}
    terms |= {name: values for name, values in built_in.items() if name in weights}
    total = mix(terms, weights) if terms else jnp.zeros(valid.shape)  # It may only distil.

    counted = ~(valid & from_text.is_unknown)
    valid &= counted & ~from_text.is_refused & jnp.isfinite(total)
    # Every valid response has the format's term, so it counts as what an invalid one lacks.
    margin = options.invalid_margin + jnp.maximum(weights.get("format", 0), 0)
    ranked = penalise_invalid(total, valid, margin=margin, penalty=options.invalid_penalty)
    advantages = options.advantages(ranked, counted)
    if raw_scores is not None:
        terms["score"] = raw_scores
    rewards = Rewards(terms, total, valid, counted, ranked, advantages, (advantages != 0).any(-1))
    return jax.tree.map(runtime.constrain, rewards), _means(rewards, options)


def _means(rewards: Rewards, options: MixingOptions) -> dict[str, Mean]:
    valid, counted = rewards.valid, rewards.counted
    means = {
        "invalid_share": Mean.of(~valid, counted),
        "no_signal_share": Mean((~rewards.has_signal).sum(), len(valid)),
    }
    if CULTURE in rewards.terms:
        is_saturated = abs(rewards.terms[CULTURE] - 0.5) > _SATURATED
        means["saturated_share"] = Mean.of(is_saturated & options.is_saturation_logged, valid)
    by_name = {f"reward/{name}": values for name, values in rewards.terms.items()}
    for name, values in ({"reward": rewards.total} | by_name).items():
        means[name] = Mean.of(values, valid)
        means[f"{name}/spread"] = Mean.of(values.std(-1, where=valid), valid.sum(-1) > 1)
    if "format" in rewards.terms:
        means["reward/format"] = Mean.of(valid, counted)
    return means
