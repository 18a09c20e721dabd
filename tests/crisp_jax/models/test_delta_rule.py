"""The chunked delta rule over a pack, against the recurrence on each sequence by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from crisp_jax.models.kernels.delta_rule import DeltaTokens, packed_delta_rule

T, H, R, K, V = 60, 2, 2, 4, 3


def by_each_token(tokens, pack):
    """Keeps the state after every token, and starts each one from its predecessor's."""
    previous = jnp.where(pack.position[0] == 0, T, pack.previous[0])

    def step(states, i):
        q, k, v, g, beta = (x[i] for x in tokens)
        state = states[previous[i]] * jnp.exp(g)[..., None, None]
        error = v - jnp.einsum("hk,hrkv->hrv", k, state)
        state += jnp.einsum("hk,hr,hrv->hrkv", k, beta, error)
        return states.at[i].set(state), jnp.einsum("hk,hrkv->hrv", q, state)

    return jax.lax.scan(step, jnp.zeros((T + 1, H, R, K, V)), jnp.arange(T))[1]


@jax.jit(static_argnums=3)
def outputs_and_gradients(tokens, pack, back, chunk):
    def outputs(tokens):
        spans = jax.tree.map(lambda x: x[0], pack.spans)
        found = packed_delta_rule(tokens, spans, chunk) if chunk else by_each_token(tokens, pack)
        return found * (pack.group[0] >= 0)[:, None, None, None]

    found, pull = jax.vjp(outputs, tokens)
    return {"o": found, **pull(back)[0]._asdict()}


def random_tokens(rng, spread):
    keys = 1 + spread * rng.standard_normal((2, T, H, K), "f4")
    q, k = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    g, beta = rng.random((2, T, H, R), "f4")
    return DeltaTokens(q, k, rng.standard_normal((T, H, R, V), "f4"), -(g**4) * spread, beta)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(2, 2, 2), (3, 5, 2), (9, 2, 8), (20, 2, 20)]),
    chunk=st.sampled_from([8, 64]),
    spread=st.sampled_from([0.01, 1.0, 30.0]),  # From keys all alike, to a decay that underflows.
)
def test_a_response_goes_on_from_its_prompts_state_and_gradients_flow_back(
    runtime, seed, shape, chunk, spread
):
    count, rng = T // (shape[0] + shape[1] * shape[2]), np.random.default_rng(seed)
    pack, _ = tiny.one_pack(tiny.random_groups(count, seed, shape), T, runtime)
    tokens, back = random_tokens(rng, spread), rng.standard_normal((T, H, R, V), "f4")
    tiny.assert_close(*(outputs_and_gradients(tokens, pack, back, own) for own in (chunk, 0)), 2e-4)
