"""The compiled sampler: G responses for each prompt, until all have ended."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from crisp_jax.models.attention import KeysAndValues
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.group import Tokens
from crisp_jax.models.layers import Rotary
from crisp_jax.models.logits import to_logits
from crisp_jax.parallel.batches import map_batch
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling import cache as kv
from crisp_jax.sampling.choice import choose


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    group_size: int
    max_tokens: int
    end_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    rationale_budget: int = 0  # After this many tokens with no marker, `separator_ids` follow.
    separator_ids: tuple[int, ...] = ()
    micro_batch_size: int = 0  # Prompts decoded at once; 0 is all.


class Rollout(NamedTuple):
    responses: Tokens  # [B, G, R], with the end token.
    log_probs: Float[Array, "B G R"]
    sampled: Bool[Array, "B G R"]  # False for padding, and where the sampler wrote the marker.
    ended: Bool[Array, "B G"]  # False where the length limit cut a response off.


class _Decoding(NamedTuple):
    place: Int[Array, ""]
    rollout: Rollout
    marker_state: Int[Array, "B G"]
    over_budget: Bool[Array, "B G"]
    hidden: Float[Array, "B G D"]
    cache: list[KeysAndValues]


@functools.partial(jax.jit, static_argnames=("options", "runtime"))
def sample(
    model: Decoder,
    prompt: Tokens,
    keys: UInt32[Array, "B 2"],
    automaton: Int[Array, "states V"],
    *,
    options: SamplingOptions,
    runtime: Runtime,
) -> Rollout:
    """Samples each prompt's group from its own key, so no result depends on its neighbours.

    `automaton` is `Format.marker_automaton`. An empty prompt is padding, and gets no response.
    """
    weights = kv.lay_out(model, runtime.for_decoding())

    def sample_some(rows: tuple[Tokens, Array]) -> Rollout:
        rollout = _sample(model, weights, *rows, automaton, options, runtime)
        return jax.tree.map(lambda x: runtime.constrain(x, "batch"), rollout)

    return map_batch(sample_some, (prompt, keys), options.micro_batch_size, runtime)


def _sample(
    model: Decoder,
    weights: kv.DecodingWeights,
    prompt: Tokens,
    keys: Array,
    automaton: Array,
    options: SamplingOptions,
    runtime: Runtime,
) -> Rollout:
    B, G, R = len(keys), options.group_size, options.max_tokens
    decoding = runtime.for_decoding()
    hidden, prompt_cache = kv.prefill(model, prompt, runtime)
    draw = functools.partial(
        choose, temperature=options.temperature, top_k=options.top_k, top_p=options.top_p
    )

    def step(state: _Decoding) -> _Decoding:
        index, rollout, marker_state, over_budget, hidden, cache = state
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
        logits = to_logits(hidden, weights.unembedding, decoding)
        tokens, log_probs = jax.vmap(draw)(step_keys, logits)

        written = jnp.zeros_like(over_budget)
        if options.rationale_budget and options.separator_ids:
            past = index - options.rationale_budget
            over_budget |= (past == 0) & (marker_state < len(automaton) - 1)
            written = over_budget & (past < len(options.separator_ids))
            separator = jnp.array(options.separator_ids)
            tokens = jnp.where(written, separator.at[past].get(mode="clip"), tokens)
            marker_state = automaton[marker_state, tokens]

        live = ~rollout.ended
        rollout = Rollout(
            Tokens(
                rollout.responses.ids.at[..., index].set(tokens * live),
                rollout.responses.length + live,
            ),
            rollout.log_probs.at[..., index].set(jnp.where(live & ~written, log_probs, 0)),
            rollout.sampled.at[..., index].set(live & ~written),
            rollout.ended | (tokens[..., None] == jnp.array(options.end_ids, int)).any(-1),
        )
        rotary = Rotary.at(prompt.length[:, None] + index, model.arch)
        hidden, cache = kv.decode_token(
            weights, tokens, index, rotary, prompt.length, prompt_cache, cache, decoding
        )
        return _Decoding(index + 1, rollout, marker_state, over_budget, hidden, cache)

    def zeros(dtype: type, *shape: int) -> Array:
        return decoding.constrain(jnp.zeros((B, G, *shape), dtype), "batch")

    padding = zeros(bool) | (prompt.length[:, None] == 0)
    start = _Decoding(
        jnp.array(0),
        Rollout(Tokens(zeros(int, R), zeros(int)), zeros(float, R), zeros(bool, R), padding),
        zeros(int),
        zeros(bool),
        decoding.constrain(jnp.repeat(hidden[:, None], G, axis=1), "batch"),
        kv.empty_cache(prompt_cache, G, R, decoding),
    )
    return jax.lax.while_loop(
        lambda state: (state.place < R) & ~state.rollout.ended.all(), step, start
    ).rollout
