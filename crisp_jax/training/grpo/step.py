"""The compiled programs of a GRPO step. Nothing between them touches the host."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from crisp_jax.models.decoder import Decoder, Weights, with_weights, without_adapters
from crisp_jax.models.flops import batch_flops
from crisp_jax.models.group import Group, Tokens, token_log_probs
from crisp_jax.parallel.batches import map_batch, split_batch
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Sigmoid, calibrate
from crisp_jax.rewards.mixing import group_advantages, mix, penalise_invalid
from crisp_jax.rewards.scorer import group_scores
from crisp_jax.rewards.split import IdMap, as_reply, find_sections
from crisp_jax.sampling.sampler import Rollout, SamplingOptions, sample
from crisp_jax.training.grpo.loss import LossOptions, Targets, grpo_loss
from crisp_jax.training.update import Mean, Schedule, TrainState, UpdateOptions, update


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What shapes the programs. Changing any of it compiles them again."""

    sampling: SamplingOptions
    loss: LossOptions
    update: UpdateOptions
    answer_width: int  # Of the reward model's reply.
    rationale_width: int  # Of NGS's.
    convex_mix: bool = False
    invalid_margin: float = 0.05
    signal_threshold: float = 1e-4
    divide_by_std: bool = True
    minibatch_size: int = 0
    updates_per_rollout: int = 1
    score_micro_batch_size: int = 0


class Knobs(NamedTuple):
    """Traced settings: a sweep over these compiles once."""

    ngs_weight: ArrayLike
    kl_weight: ArrayLike
    sigmoid: Sigmoid
    schedule: Schedule


class Prompts(NamedTuple):
    """The same scenarios in each model's template. Only NGS's holds the norm."""

    policy: Tokens
    rm: Tokens
    ngs: Tokens | None


class Scorers(NamedTuple):
    rm: Decoder
    ngs: Decoder | None
    rm_ids: IdMap | None  # Both are None on the host path.
    ngs_ids: IdMap | None


class Replies(NamedTuple):
    """A rollout as the scorers read it."""

    answer: Tokens
    rationale: Tokens | None
    valid: Bool[Array, "B G"]


class Rewards(NamedTuple):
    score: Float[Array, "B G"]
    culture: Float[Array, "B G"]
    grounded: Float[Array, "B G"]
    total: Float[Array, "B G"]  # Before the penalty for an invalid output.
    valid: Bool[Array, "B G"]
    advantages: Float[Array, "B G"]


_jit = functools.partial(jax.jit, static_argnames=("options", "runtime"))


@_jit
def rollout_step(
    params: Weights,
    model: Decoder,
    prompt: Tokens,
    key: UInt32[Array, " 2"],
    index: Int[Array, ""],
    automaton: Int[Array, "states V"],
    *,
    options: SamplingOptions,
    runtime: Runtime,
) -> Rollout:
    """Samples batch number `index`. The weights' copy for decoding is gone when it returns."""
    keys = jax.random.split(jax.random.fold_in(key, index), len(prompt.length))
    policy = with_weights(model, params)
    return sample(policy, prompt, keys, automaton, options=options, runtime=runtime)


def split_rollout(
    rollout: Rollout, automaton: Array, scorers: Scorers, options: StepOptions
) -> Replies:
    assert scorers.rm_ids is not None, "the host must split for unrelated vocabularies"
    ids = rollout.responses.ids
    rationale, answer = find_sections(rollout, automaton)
    return Replies(
        as_reply(ids, answer, scorers.rm_ids, options.answer_width),
        scorers.ngs_ids and as_reply(ids, rationale, scorers.ngs_ids, options.rationale_width),
        rollout.ended & (answer & scorers.rm_ids.visible[ids]).any(-1),
    )


@_jit
def reward_step(
    scorers: Scorers,
    prompts: Prompts,
    rollout: Rollout,
    automaton: Int[Array, "states V"],
    knobs: Knobs,
    replies: Replies | None = None,
    extra: Float[Array, "B G"] | None = None,
    *,
    options: StepOptions,
    runtime: Runtime,
) -> tuple[Rewards, dict[str, Array]]:
    """Split, score, calibrate, mix, advantages. The host path brings `replies` ready made."""
    replies = replies or split_rollout(rollout, automaton, scorers, options)

    def answer_scores(group: Group) -> Array:
        """An answer may fill the response, but the rationale usually leaves it half or less."""
        ids, length = group.responses
        half = Group(group.prompt, Tokens(ids[..., : -(-ids.shape[-1] // 2)], length))
        return jax.lax.cond(
            length.max() <= half.responses.ids.shape[-1],
            lambda: group_scores(scorers.rm, half, runtime),
            lambda: group_scores(scorers.rm, group, runtime),
        )

    answers, size = Group(prompts.rm, replies.answer), options.score_micro_batch_size
    score, flops = (
        map_batch(answer_scores, answers, size, runtime),
        batch_flops(scorers.rm, answers),
    )
    culture, grounded = calibrate(score, knobs.sigmoid), jnp.zeros_like(score)
    if scorers.ngs is not None and prompts.ngs is not None and replies.rationale is not None:
        judge = functools.partial(group_scores, scorers.ngs, runtime=runtime)
        rationales = Group(prompts.ngs, replies.rationale)
        grounded = map_batch(judge, rationales, size, runtime)
        flops += batch_flops(scorers.ngs, rationales)
    total = mix(culture, grounded, knobs.ngs_weight, convex=options.convex_mix)
    total += 0 if extra is None else extra
    valid = replies.valid & jnp.isfinite(total)
    advantages = group_advantages(
        penalise_invalid(total, valid, margin=options.invalid_margin),
        threshold=options.signal_threshold,
        divide_by_std=options.divide_by_std,
    )

    parts = {"reward": total, "reward/culture": culture, "reward/score": score}
    parts |= {"reward/grounded": grounded} if scorers.ngs is not None else {}
    parts |= {"reward/extra": extra} if extra is not None else {}
    metrics = {name: Mean.of(values, valid).value for name, values in parts.items()}
    for name, values in parts.items():
        metrics[f"{name}/spread"] = Mean.of(values.std(-1, where=valid), valid.sum(-1) > 1).value
    saturated = knobs.sigmoid.enabled & (abs(culture - 0.5) > 0.49)
    metrics |= {
        "saturated_share": Mean.of(saturated, valid).value,
        "invalid_share": 1 - valid.mean(),
        "no_signal_share": (advantages == 0).all(-1).mean(),
        "length": rollout.responses.length.mean(),
        "flops": flops,
    }
    rewards = Rewards(score, culture, grounded, total, valid, advantages)
    return jax.tree.map(lambda x: runtime.constrain(x, "batch"), rewards), metrics


def policy_loss(
    model: Decoder,
    batch: tuple[Group, Targets],
    kl_weight: ArrayLike,
    options: StepOptions,
    runtime: Runtime,
) -> dict[str, Mean]:
    group, targets = batch
    temperature = options.sampling.temperature
    log_probs, entropy = token_log_probs(model, group, runtime, temperature=temperature)
    means = grpo_loss(log_probs, targets, kl_weight, options.loss)
    return means | {"entropy": Mean.of(entropy, targets.mask)}


@functools.partial(_jit, donate_argnames="state")
def update_step(
    state: TrainState,
    model: Decoder,
    reference: Weights | None,
    prompt: Tokens,
    rollout: Rollout,
    advantages: Float[Array, "B G"],
    knobs: Knobs,
    *,
    options: StepOptions,
    runtime: Runtime,
) -> tuple[TrainState, dict[str, Array]]:
    """Learns from one rollout, in one optimiser update or several.

    `reference` holds the starting values of the trained weights, and shares the frozen ones with
    the policy. With LoRA it is empty: the reference is the policy with its adapters off.
    """
    group, temperature = Group(prompt, rollout.responses), options.sampling.temperature

    def log_probs(model: Decoder) -> Array:
        def some(group: Group) -> Array:
            return token_log_probs(model, group, runtime, temperature=temperature)[0]

        return map_batch(some, group, options.update.micro_batch_size, runtime)

    several = options.updates_per_rollout > 1 or 0 < options.minibatch_size < len(advantages)
    old = log_probs(with_weights(model, state.params)) if several else None
    anchor = None
    if reference is not None:
        anchor = log_probs(without_adapters(with_weights(model, reference), merge=False))
    batch = group, Targets(advantages, rollout.sampled, rollout.log_probs, old, anchor)
    loss = functools.partial(
        policy_loss, kl_weight=knobs.kl_weight, options=options, runtime=runtime
    )

    def learn(state: TrainState, batch: tuple[Group, Targets]) -> tuple[TrainState, dict]:
        return update(loss, state, model, batch, knobs.schedule, options.update, runtime)

    if several:
        minibatches = split_batch(batch, options.minibatch_size, runtime)
        state, metrics = jax.lax.scan(
            lambda state, _: jax.lax.scan(learn, state, minibatches),
            state,
            length=options.updates_per_rollout,
        )
        metrics = jax.tree.map(jnp.mean, metrics)
    else:
        state, metrics = learn(state, batch)
    state = state._replace(step=state.step + 1)
    passes = 1 + several + (reference is not None)  # The first is the rollout.
    training = options.updates_per_rollout * batch_flops(model, group, backward=True)
    return state, metrics | {
        "tokens": group.token_count,
        "padding_share": group.padding_share,
        "flops": passes * batch_flops(model, group) + training,
        "responses": state.step * advantages.size,
    }
