"""The gated delta rule (Yang et al., 2025), a token at a time or a chunk at a time, in plain XLA.

A head's state is a K × V matrix. Each token decays it, corrects it towards its value, and reads it:

    S ← exp(g) S        S ← S + k ⊗ β (v - kᵀS)        o = qᵀS

Within a chunk the corrections solve one triangular system. That holds for any tree of tokens, so a
chunk may have a prompt's end and several responses that each go on from it. Each of H key heads has
R value heads, and states are in f32.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from crisp_jax.models.pack import Spans

_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_exact_product = functools.partial(jnp.matmul, precision="highest")


class DeltaTokens(NamedTuple):
    """The rule's inputs. A token with g = β = 0 leaves the state as it is."""

    q: Float[Array, "*T H K"]
    k: Float[Array, "*T H K"]
    v: Float[Array, "*T H R V"]
    g: Float[Array, "*T H R"]  # The log of the decay.
    beta: Float[Array, "*T H R"]

    @classmethod
    def convolved(
        cls,
        latest: Sequence[Float[Array, "*T H channels"]],
        taps: Float[Array, "H channels taps"],
        g: Float[Array, "*T H R"],
        beta: Float[Array, "*T H R"],
        key_size: int,
    ) -> "DeltaTokens":
        """Returns the inputs, from the projections of each token's `latest`, oldest first."""
        terms = [x.astype(jnp.float32) * taps[..., i] for i, x in enumerate(latest)]
        mixed = jax.nn.silu(functools.reduce(jnp.add, terms))
        q, k, v = jnp.split(mixed, [key_size, 2 * key_size], axis=-1)
        q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        q, v, dtype = q * key_size**-0.5, v.reshape(*g.shape, -1), latest[0].dtype
        return cls(q.astype(dtype), k.astype(dtype), v.astype(dtype), g, beta)


def one_step(
    state: Float[Array, "*T H R K V"], token: DeltaTokens
) -> tuple[Float[Array, "*T H R K V"], Float[Array, "*T H R V"]]:
    """Returns the new state and the output. Both products read the old state, in one pass."""
    q, k = (x.astype(jnp.float32)[..., None, :, None] for x in (token.q, token.k))
    decay = jnp.exp(token.g)[..., None]
    correction = token.beta[..., None] * (token.v - decay * (k * state).sum(-2))
    output = decay * (q * state).sum(-2) + (q * k).sum(-2) * correction
    return decay[..., None] * state + k * correction[..., None, :], output


class Paths(NamedTuple):
    """How a chunk's C tokens lie between the S states that come in and the S that go out."""

    sees: Bool[Array, "C C"]  # Each token's ancestors in the chunk, and itself.
    starts_from: Bool[Array, "C S"]  # The state that its path begins with. With none, it is zero.
    ends: Bool[Array, "S C"]  # The path to each new state.
    ends_from: Bool[Array, "S S"]  # The state that this path begins with.


class Chunk(NamedTuple):
    """All that is known of a chunk before the states that come in."""

    qk: Float[Array, "2 C H K"]
    v: Float[Array, "H R C V"]
    solve: Float[Array, "H R C C"]  # From the errors of the incoming states to the corrections.
    attend: Float[Array, "H R C C"]  # From the corrections to the outputs.
    entering: Float[Array, "H R S C"]  # The decay from each old state to each token.
    leaving: Float[Array, "H R S C"]  # From each token to each new state.
    passing: Float[Array, "H R S S"]  # From each old state to each new one.

    @classmethod
    def of(cls, tokens: DeltaTokens, paths: Paths) -> "Chunk":
        q, k, v = tokens[:3]
        g, beta = (jnp.moveaxis(x, 0, -1)[..., None, :] for x in tokens[3:])
        so_far, in_all = (jnp.where(on, g, 0).sum(-1) for on in (paths.sees, paths.ends))

        def decay(until: Array, on_path: Array) -> Array:
            return jnp.exp(jnp.where(on_path, until[..., None] - so_far[..., None, :], -jnp.inf))

        within, qk = decay(so_far, paths.sees), jnp.stack([q, k])
        by_query, by_key = _dot("nihk,jhk->nhij", qk, k)[:, :, None]
        solve = _unit_lower_inverse(jnp.tril(beta.mT * by_key * within, -1)) * beta
        return cls(
            qk=qk,
            v=jnp.moveaxis(v, 0, 2),
            solve=solve.astype(v.dtype),
            attend=(by_query * within).astype(v.dtype),
            entering=jnp.exp(so_far)[..., None, :] * paths.starts_from.T,
            leaving=decay(in_all, paths.ends),
            passing=jnp.exp(in_all)[..., None] * paths.ends_from,
        )


def advance(
    states: Float[Array, "H R S K V"], chunk: Chunk
) -> tuple[Float[Array, "H R S K V"], Float[Array, "C H R V"]]:
    """Returns the states after a chunk, and its tokens' outputs."""
    dtype = chunk.v.dtype
    reads = _dot("nchk,hrskv->nhrscv", chunk.qk, states.astype(dtype))
    by_query, by_key = (reads * chunk.entering[..., None]).sum(3)
    corrections = _dot("hrij,hrjv->hriv", chunk.solve, (chunk.v - by_key).astype(dtype))
    outputs = by_query + _dot("hrij,hrjv->hriv", chunk.attend, corrections.astype(dtype))
    lasting = (chunk.leaving[..., None] * corrections[:, :, None]).astype(dtype)
    passed = (chunk.passing[..., None, None] * states[:, :, None]).sum(3)
    states = passed + _dot("chk,hrscv->hrskv", chunk.qk[1], lasting)
    return states, jnp.moveaxis(outputs, 2, 0).astype(dtype)


def packed_delta_rule(tokens: DeltaTokens, spans: Spans, chunk: int) -> Float[Array, "T H R V"]:
    """Returns the outputs for one row of a pack. A response starts from its prompt's final state.

    Only one group reaches across a chunk's edge. So two states go from chunk to chunk: that of the
    group's prompt, and that of the response under way.
    """
    (T, H, R, V), K = tokens.v.shape, tokens.k.shape[-1]
    indices = jnp.arange(T + -T % chunk)
    tokens, spans = jax.tree.map(
        lambda x: jnp.pad(x, [(0, -T % chunk)] + [(0, 0)] * (x.ndim - 1)), (tokens, spans)
    )
    spans = spans._replace(start=jnp.where(indices < T, spans.start, indices))
    tokens, spans, indices = jax.tree.map(
        lambda x: x.reshape(-1, chunk, *x.shape[1:]), (tokens, spans, indices)
    )
    chunks = jax.vmap(Chunk.of)(tokens, jax.vmap(_paths)(spans, indices))
    step = jax.checkpoint(advance, prevent_cse=False)
    _, outputs = jax.lax.scan(step, jnp.zeros((H, R, 2, K, V)), chunks)
    return outputs.reshape(-1, H, R, V)[:T]


def _paths(spans: Spans, indices: Array) -> Paths:
    """State 0 is the prompt's, and state 1 the response's."""
    start, prompt_start, prompt_end = (x[:, None] for x in spans)
    sees = (start <= indices) & (indices <= indices[:, None])
    sees |= (prompt_start <= indices) & (indices < prompt_end)
    in_response = spans.prompt_start < spans.prompt_end
    group_goes_on = jnp.where(in_response, spans.prompt_start, spans.start) < indices[0]
    response_goes_on = in_response & (spans.start < indices[0])
    starts_from = jnp.stack([group_goes_on & ~response_goes_on, response_goes_on], 1)
    ends = jnp.stack([sees[-1] & ~in_response, sees[-1]])
    ends_from = jnp.stack([group_goes_on[-1] & jnp.array([True, False]), starts_from[-1]])
    return Paths(sees, starts_from, ends, ends_from)


@jax.custom_vjp
def _unit_lower_inverse(lower: Float[Array, "... C C"]) -> Float[Array, "... C C"]:
    """Returns (I + lower)⁻¹ from products alone, by doubling the diagonal blocks that are done.

    A power series would need as few, but its terms grow huge where keys are alike.
    """
    index, size = jnp.arange(lower.shape[-1]), 2
    apart = index[:, None] ^ index  # Below n, a power of two, for indices in one block of n.
    inverse = jnp.eye(len(index)) - jnp.where(apart == 1, lower, 0)
    while size < len(index):
        corners = jnp.where((size <= apart) & (apart < 2 * size), lower, 0)
        inverse -= _exact_product(inverse, _exact_product(corners, inverse))
        size *= 2
    return inverse


def _inverse_forward(lower: Array) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(lower)
    return inverse, inverse


def _inverse_backward(inverse: Array, grad: Array) -> tuple[Array]:
    return (-_exact_product(inverse.mT, _exact_product(grad, inverse.mT)),)


_unit_lower_inverse.defvjp(_inverse_forward, _inverse_backward)
