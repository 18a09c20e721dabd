"""Leaves out of an update the responses that would add nothing to GRPO's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.rollout import Completions, Rollout


def trim_rollout(
    rollout: Rollout,
    advantages: Float[Array, "B G"],
    *,
    has_loss: Bool[Array, "B G"] | None = None,
    first_turns: int = 0,
    skip_zero_advantages: bool = False,
) -> tuple[Rollout, Float[Array, "B G"]]:
    """Returns a rollout that is cheaper to train on, and the `copies` that `grpo_loss` then needs.

    Equal responses of one group are computed once, and count as often as they came.

    Args:
        rollout: as it was sampled.
        advantages: one for each response.
        has_loss: False takes a response out of the loss, and out of its normalisation.
        first_turns: above 0, only this many of an episode's turns have a loss.
        skip_zero_advantages: a response with no advantage is not computed, but still counts in the
            normalisation. The gradient is the same unless the loss has another term, such as KL.
    """
    sampled, copies, lengths = _trim(
        rollout.completions,
        advantages,
        has_loss,
        first_turns=first_turns,
        end_ids=rollout.end_ids,
        skip_zero_advantages=skip_zero_advantages,
        runtime=rollout.runtime,
    )
    completions = rollout.completions._replace(sampled=sampled)
    trimmed = dataclasses.replace(rollout, completions=completions, lengths=jax.device_get(lengths))
    return trimmed, copies


@jax.jit(static_argnames=("first_turns", "end_ids", "skip_zero_advantages", "runtime"))
def _trim(
    completions: Completions,
    advantages: Float[Array, "B G"],
    has_loss: Bool[Array, "B G"] | None,
    *,
    first_turns: int,
    end_ids: tuple[int, ...],
    skip_zero_advantages: bool,
    runtime: Runtime,
) -> tuple[Bool[Array, "B G R"], Float[Array, "B G"], Int[Array, "B G"]]:
    """Returns the tokens that have a loss, the copies, and the lengths that are to be computed."""
    sampled = completions.sampled
    if has_loss is not None:
        sampled &= has_loss[..., None]
    if first_turns:
        ends_turn = sampled & jnp.isin(completions.responses.ids, jnp.array(end_ids, int))
        sampled &= ends_turn.cumsum(-1) - ends_turn < first_turns
    copies = _copies(completions._replace(sampled=sampled), advantages)
    is_needed = copies > 0
    if skip_zero_advantages:
        is_needed &= advantages != 0
    up_to_last_loss = (sampled * jnp.arange(1, sampled.shape[-1] + 1)).max(-1)
    return jax.tree.map(runtime.constrain, (sampled, copies, is_needed * up_to_last_loss))


def _copies(completions: Completions, advantages: Float[Array, "B G"]) -> Float[Array, "B G"]:
    """Returns how many equal responses the first of them stands for, and 0 for the others.

    A hash proposes each response's twin, and a comparison confirms it. Twins that were drawn under
    other weights differ in their log-probabilities, and so stay apart.
    """
    responses, numbers = completions.responses, jnp.arange(advantages.shape[1])
    ids = jnp.where(responses.mask, 2 * responses.ids + completions.sampled, -1)
    hashes = (ids * jax.random.bits(jax.random.key(0), ids.shape[-1:]).astype(ids.dtype)).sum(-1)
    twin = (hashes[:, :, None] == hashes[:, None, :]).argmax(-1)

    def gap(values: Array) -> Array:
        return abs(values - jnp.take_along_axis(values, twin[..., None], 1)).max(-1)

    log_probs = jnp.where(completions.sampled, completions.log_probs, 0)
    is_same = (gap(ids) == 0) & (gap(advantages[..., None]) < 1e-4) & (gap(log_probs) < 1e-3)
    return (jnp.where(is_same, twin, numbers)[..., None] == numbers).sum(1).astype(jnp.float32)
