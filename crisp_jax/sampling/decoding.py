"""The compiled decoding loop. It draws a burst of tokens in every slot without asking the host."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.data.tokens import Tokens
from crisp_jax.models.architecture import CacheKind
from crisp_jax.models.decoder import Decoder, Place
from crisp_jax.models.layers import Mix
from crisp_jax.models.logits import suppress, to_logits
from crisp_jax.models.many_adapters import choosing_adapters
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling import choice
from crisp_jax.sampling.automaton import TokenRules
from crisp_jax.sampling.cache import Cache
from crisp_jax.sampling.requests import Settings
from crisp_jax.sampling.sizes import BURST
from crisp_jax.sampling.streaming import TOP_TOKENS, Guidance
from crisp_jax.sampling.tables import SlotPages


class DecodeState(NamedTuple):
    """Where the response in each slot stands. Each of the model's D replicas has S slots."""

    token: Int[Array, "D S"]  # Its last one.
    sampled: Bool[Array, "D S"]  # Whether that token was drawn.
    length: Int[Array, "D S"]
    automaton_state: Int[Array, "D S"]
    ended: Bool[Array, "D S"]  # Also true of an idle slot.


class Slots(NamedTuple):
    """What a burst starts from."""

    state: DecodeState
    settings: Settings  # Here each `key` is the response's own.
    turn_start: Int[Array, "D S"]
    seen: Bool[Array, "D S V"]  # The tokens so far, if any slot has a repetition penalty.


class Drawn(NamedTuple):
    """The tokens of one burst. In each slot, only as many count as its length has grown by."""

    ids: Int[Array, "D S BURST"]
    log_probs: Float[Array, "D S BURST"]
    sampled: Bool[Array, "D S BURST"]
    top: tuple[Int[Array, "D S K BURST"], Float[Array, "D S K BURST"]] | None  # With guidance.


class StopAt(NamedTuple):
    """A burst stops once the number of live slots is down to either of these."""

    in_all: Int[Array, ""]
    in_busiest_replica: Int[Array, ""]


class _InUse(NamedTuple):
    """Whether any slot needs each costly option. One that none needs is not computed."""

    greedy: Bool[Array, ""]
    top_k: Bool[Array, ""]
    top_p: Bool[Array, ""]
    repetition_penalty: Bool[Array, ""]
    constrain: Bool[Array, ""]

    @classmethod
    def by(cls, slots: Slots) -> "_InUse":
        settings = slots.settings
        wanted = [
            settings.temperature == 0,
            settings.top_k > 0,
            settings.top_p < 1,
            settings.repetition_penalty != 1,
            settings.constrain,
        ]
        return cls._make((jnp.stack(wanted) & ~slots.state.ended).any((1, 2)))


class _Loop(NamedTuple):
    step: Int[Array, ""]
    state: DecodeState
    cache: Cache
    drawn: Drawn


def burst(
    cache: Cache,
    weights: Decoder,
    slots: Slots,
    pages: Mapping[CacheKind, SlotPages],
    stop_at: StopAt,
    rules: TokenRules,
    guidance: Guidance | None,
    *,
    decoding: Runtime,
    adapters: int,
    width: int,
) -> tuple[Cache, DecodeState, Drawn]:
    """Decodes up to `BURST` tokens, and returns the cache, the slots' new state and those tokens.

    Only the first `width` slots are computed. The results are padded to the full number, so
    that the programs before and after this one have a single shape.
    """
    all_slots = slots.turn_start.shape[1]
    slots = jax.tree.map(lambda x: x[:, :width], slots)
    settings, in_use = slots.settings, _InUse.by(slots)
    weights = choosing_adapters(weights, settings.adapter, adapters)
    most_tokens = jnp.minimum(guidance.most_tokens, BURST) if guidance else BURST

    def is_live(state: DecodeState) -> Array:
        return ~state.ended & (state.length < settings.limit)

    def goes_on(loop: _Loop) -> Array:
        live = decoding.constrain(decoding.constrain(is_live(loop.state).sum(1), "batch"))
        is_busy = (live.sum() > stop_at.in_all) & (live.max() > stop_at.in_busiest_replica)
        return (loop.step < most_tokens) & is_busy

    def one_token(loop: _Loop) -> _Loop:
        step, state, cache, drawn = loop
        live = is_live(state)
        cached = jnp.where(live, state.length + 1, 0)

        def mix_at(place: Place) -> Mix:
            kind, own = weights.arch.kinds[place.layer].mixer, cache[place.layer] or place.lent
            return functools.partial(own.in_slots, kind, pages[kind.cache], cached, decoding)

        positions = settings.opening_position + state.length
        hidden, kept, _ = weights(state.token, positions, mix_at, decoding)
        cache = [None if old is None else new for old, new in zip(cache, kept, strict=True)]
        logits = to_logits(hidden, weights.unembedding, decoding, weights.arch.logit_cap)
        so_far = Tokens(drawn.ids, state.length - slots.state.length)
        allowed = suppress(guidance.masked(logits) if guidance else logits, rules.suppressed_ids)
        unnormalised = _distribution(allowed, state, so_far, slots, in_use, rules, decoding)
        unnormalised = decoding.constrain(unnormalised, "batch", None, "vocab")
        after, log_probs = _next_token(unnormalised, state, slots, in_use, rules, decoding)
        state = jax.tree.map(functools.partial(jnp.where, live), after, state)
        top = guidance.top_tokens(logits, state.token) if guidance else None
        new = Drawn(state.token, log_probs, state.sampled, top)
        drawn = jax.tree.map(lambda old, own: old.at[..., step].set(own), drawn, new)
        return _Loop(step + 1, state, cache, drawn)

    def zeros(dtype: type, *shape: int) -> Array:
        return decoding.constrain(
            jnp.zeros((*slots.turn_start.shape, *shape, BURST), dtype), "batch"
        )

    top = (zeros(int, 1 + TOP_TOKENS), zeros(float, 1 + TOP_TOKENS)) if guidance else None
    blank = Drawn(zeros(int), zeros(float), zeros(bool), top)
    end = jax.lax.while_loop(goes_on, one_token, _Loop(jnp.int32(0), slots.state, cache, blank))

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, all_slots - width)] + [(0, 0)] * (x.ndim - 2))

    return end.cache, jax.tree.map(padded, end.state), jax.tree.map(padded, end.drawn)


def with_seen(seen: Bool[Array, "D S V"], tokens: Tokens) -> Bool[Array, "D S V"]:
    """Returns `seen`, with each slot's `tokens` marked too."""
    places = jnp.where(tokens.mask, tokens.ids, seen.shape[-1])
    return jax.vmap(jax.vmap(lambda row, at: row.at[at].set(True, mode="drop")))(seen, places)


def _distribution(
    logits: Float[Array, "D S V"],
    state: DecodeState,
    in_this_burst: Tokens,
    slots: Slots,
    in_use: _InUse,
    rules: TokenRules,
    decoding: Runtime,
) -> Float[Array, "D S V"]:
    """Returns weights in proportion to the probabilities of each slot's next token."""
    settings = slots.settings
    bits = choice.BITS_IF_SHARDED if decoding.splits(logits.shape[-1], "vocab") else 1

    def plain(logits: Array) -> Array:
        return choice.token_weights(logits, settings.temperature)

    def penalised(logits: Array) -> Array:
        seen = with_seen(slots.seen, in_this_burst)
        return choice.penalised(logits, seen, settings.repetition_penalty)

    def with_options(logits: Array) -> Array:
        logits = jax.lax.cond(in_use.repetition_penalty, penalised, _unchanged, logits)
        allowed = rules.automaton.allowed(state.automaton_state, settings.limit - state.length)
        if allowed is not None:
            logits = jnp.where(settings.constrain[..., None], allowed.mask(logits), logits)
        top_k = functools.partial(choice.keep_top_k, top_k=settings.top_k, bits_at_once=bits)
        top_p = functools.partial(choice.keep_top_p, top_p=settings.top_p, bits_at_once=bits)
        weights = jax.lax.cond(in_use.top_k, top_k, _unchanged, plain(logits))
        return jax.lax.cond(in_use.top_p, top_p, _unchanged, weights)

    has_options = in_use.repetition_penalty | in_use.constrain | in_use.top_k | in_use.top_p
    return jax.lax.cond(has_options, with_options, plain, logits)


def _unchanged(x: Array) -> Array:
    return x


def _next_token(
    weights: Float[Array, "D S V"],
    state: DecodeState,
    slots: Slots,
    in_use: _InUse,
    rules: TokenRules,
    decoding: Runtime,
) -> tuple[DecodeState, Float[Array, "D S"]]:
    """Returns each slot's state after one more token, and that token's log-probability."""
    settings, automaton = slots.settings, rules.automaton
    axis = decoding.splits(weights.shape[-1], "vocab")

    @jax.vmap
    @jax.vmap
    def draw(key: Array, index: Array, weights: Array, forced: Array) -> tuple[Array, Array]:
        return choice.choose(jax.random.fold_in(key, index), weights, forced, axis)

    rows, by_token = decoding.spec(weights, "batch"), decoding.spec(weights, "batch", None, "vocab")
    draw_all = decoding.on_each_device(draw, (rows, rows, by_token, rows), rows) if axis else draw
    likeliest = jax.lax.cond(
        in_use.greedy, lambda: weights.argmax(-1), lambda: jnp.zeros_like(state.token)
    )
    forced = jnp.where(settings.temperature == 0, likeliest, -1)
    token, log_probs = draw_all(settings.key, state.length, weights, forced)

    is_written = jnp.zeros_like(state.ended)  # By the sampler, to close a rationale.
    if len(separator := jnp.asarray(rules.separator_ids)):
        past = state.length - slots.turn_start - settings.rationale_budget
        begins = (past == 0) & automaton.thinks[state.automaton_state]
        goes_on = (past > 0) & (past < len(separator)) & ~state.sampled
        is_written = (settings.rationale_budget > 0) & (begins | goes_on)
        token = jnp.where(is_written, separator.at[past].get(mode="clip"), token)
    after = DecodeState(
        token=token,
        sampled=~is_written,
        length=state.length + 1,
        automaton_state=automaton.after(state.automaton_state, token),
        ended=(token[..., None] == jnp.asarray(rules.end_ids)).any(-1),
    )
    return after, jnp.where(is_written, 0, log_probs)
