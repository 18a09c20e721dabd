"""Runs a model on a pack, to get a classifier's outputs or the tokens' log-probabilities."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from crisp_jax.models.architecture import DeltaNetKind
from crisp_jax.models.attention import packed_attention
from crisp_jax.models.decoder import Decoder, Place
from crisp_jax.models.delta_net import packed_recurrence
from crisp_jax.models.layers import Mix
from crisp_jax.models.logits import Allowed, Scaling, chunked_log_probs
from crisp_jax.models.pack import Pack
from crisp_jax.models.stacks import lenders
from crisp_jax.parallel.runtime import Runtime


def hidden_states(model: Decoder, pack: Pack, runtime: Runtime) -> Float[Array, "N T D"]:
    """Returns the hidden state of every token, after the final norm."""
    mixers, lending = [kind.mixer for kind in model.arch.kinds], lenders(model.arch)
    # These are made before the scan over layers, so that the pack's mask is computed once.
    over_pack: dict[Any, Callable[..., Array]] = {
        mixer: packed_recurrence(pack, runtime, mixer)
        if isinstance(mixer, DeltaNetKind)
        else packed_attention(pack, runtime, mixer.spec)
        for mixer in dict.fromkeys(mixers)
    }

    def mix_at(place: Place) -> Mix:
        mix = over_pack[mixers[place.layer]]

        def attend(q: Array, *own: Array) -> tuple[Array, Any]:
            output = mix(q, *place.lent or own, slides=place.slides)
            return output, own if place.layer in lending else None

        is_recurrent = isinstance(mixers[place.layer], DeltaNetKind)
        return (lambda *inputs: (mix(*inputs), None)) if is_recurrent else attend

    counted = None if model.routings is None else pack.in_response
    hidden, _, routing = model(pack.ids, pack.position, mix_at, runtime, counted)
    if model.routings is not None and routing is not None:
        model.routings.append(routing)
    return hidden


def classify(model: Decoder, pack: Pack, runtime: Runtime) -> Float[Array, "N T labels"]:
    """Returns the classifier head's f32 outputs. A response's score is at its last token."""
    assert model.score is not None, "a language model has no classifier head"
    hidden = hidden_states(model, pack, runtime)
    with jax.default_matmul_precision("highest"):  # By default a TPU rounds the head to bf16.
        return model.score(hidden.astype(jnp.float32), runtime)


def rewards_by_head(outputs: Float[Array, "N T H"]) -> Float[Array, "N T H"]:
    """Returns a reward model's scores. Any output after the first is added to the first."""
    return outputs.at[..., 1:].add(outputs[..., :1])


def token_log_probs(
    model: Decoder,
    pack: Pack,
    runtime: Runtime,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    allowed: Allowed | None = None,
    suppressed_ids: tuple[int, ...] = (),
) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
    """Returns the log-probability and the entropy at each response token, and 0 elsewhere.

    Both are those of the distribution that was sampled: it is limited to the tokens that are
    `allowed` and not suppressed, and then to those that top-k and top-p keep.
    """
    hidden = hidden_states(model, pack, runtime)
    # Response tokens move to the front of their row, so that only their logits are computed.
    order = jnp.argsort(~pack.in_response, axis=1, stable=True)
    to_front = functools.partial(jnp.take_along_axis, indices=order, axis=1)
    sources, targets = to_front(pack.previous), to_front(pack.ids)
    hidden = jnp.take_along_axis(hidden, sources[..., None], axis=1, mode="promise_in_bounds")
    count = pack.in_response.sum(1).max()
    allowed = allowed.at(to_front) if allowed else None
    scaling = Scaling(temperature, top_k, top_p, model.arch.logit_cap, suppressed_ids)
    results = chunked_log_probs(
        hidden, targets, count, model.unembedding, scaling, runtime, allowed
    )
    back = jnp.cumsum(pack.in_response, axis=1) - 1
    log_probs, entropy = (
        jnp.where(pack.in_response, jnp.take_along_axis(x, back, axis=1), 0) for x in results
    )
    return log_probs, entropy


@jax.jit(static_argnums=2)
def response_log_probs(model: Decoder, pack: Pack, runtime: Runtime) -> Float[Array, "N T"]:
    """Returns each whole response's log-probability, repeated at each of its tokens."""
    return pack.totals(token_log_probs(model, pack, runtime)[0])
