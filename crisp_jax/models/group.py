"""The group: one prompt and its responses, with the prompt computed once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.models.attention import group_attention
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.logits import chunked_log_probs
from crisp_jax.parallel.runtime import Runtime


class Tokens(NamedTuple):
    """Sequences padded on the right. Lengths alone mark the padding; its ids mean nothing."""

    ids: Int[Array, "... L"]
    length: Int[Array, "..."]

    @property
    def mask(self) -> Bool[Array, "... L"]:
        return jnp.arange(self.ids.shape[-1]) < self.length[..., None]


class Group(NamedTuple):
    """A batch of prompts [B, P] and their responses [B, G, R]. An empty response is padding."""

    prompt: Tokens
    responses: Tokens

    @property
    def token_count(self) -> Int[Array, ""]:
        return self.prompt.length.sum() + self.responses.length.sum()

    @property
    def padding_share(self) -> Float[Array, ""]:
        return 1 - self.token_count / (self.prompt.ids.size + self.responses.ids.size)


def hidden_states(
    model: Decoder, group: Group, runtime: Runtime
) -> tuple[Float[Array, "B D"], Float[Array, "B G R D"]]:
    """The final hidden states of each prompt's last token, and of every response token."""
    prompt, responses = group
    (B, P), (_, G, R) = prompt.ids.shape, responses.ids.shape
    tokens = jnp.concatenate([prompt.ids, responses.ids.reshape(B, G * R)], axis=1)
    after_prompt = prompt.length[:, None] + jnp.tile(jnp.arange(R), G)
    positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(P), (B, P)), after_prompt], axis=1)

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, None]:
        return group_attention(q, k, v, prompt.length, (P, G, R), runtime), None

    hidden, _ = model(tokens, positions, attend, runtime)
    return last_token(hidden[:, :P], prompt.length), hidden[:, P:].reshape(B, G, R, -1)


def last_token(hidden: Float[Array, "... L D"], length: Int[Array, "..."]) -> Float[Array, "... D"]:
    index = jnp.maximum(length - 1, 0)[..., None, None]
    return jnp.take_along_axis(hidden, index, axis=-2)[..., 0, :]


def classify(model: Decoder, group: Group, runtime: Runtime) -> Float[Array, "B G labels"]:
    """The classifier head's f32 output at each response's last token."""
    assert model.score is not None, "a language model has no classifier head"
    _, hidden = hidden_states(model, group, runtime)
    with jax.default_matmul_precision("highest"):  # Or a TPU would round the head to bf16.
        return model.score(last_token(hidden, group.responses.length).astype(jnp.float32), runtime)


def token_log_probs(
    model: Decoder, group: Group, runtime: Runtime, *, temperature: float = 1.0
) -> tuple[Float[Array, "B G R"], Float[Array, "B G R"]]:
    """Each response token's log-probability, and the entropy at its place, at `temperature`.

    The entropy is for logging, and has no gradient.
    """
    B, G, R = group.responses.ids.shape
    first, rest = hidden_states(model, group, runtime)
    first = jnp.broadcast_to(first[:, None, None], (B, G, 1, first.shape[-1]))
    hidden = jnp.concatenate([first, rest[:, :, :-1]], axis=2)
    targets = group.responses.ids.reshape(B, G * R)
    log_probs, entropy = chunked_log_probs(
        hidden.reshape(B, G * R, -1), targets, model.unembedding, temperature, runtime
    )
    return log_probs.reshape(B, G, R), entropy.reshape(B, G, R)
