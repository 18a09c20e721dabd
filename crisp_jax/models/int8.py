"""Rounds the layers' matrices to int8, with a scale for each output. Only weights are rounded.

Embeddings, heads, norms, adapters, gates, routers and experts keep their precision.
"""

import functools

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jaxtyping import Array

from crisp_jax.models.decoder import Decoder, copy_modules
from crisp_jax.models.delta_net import DeltaNet
from crisp_jax.models.linear import Linear
from crisp_jax.models.mlp import MLP
from crisp_jax.models.self_attention import Attention
from crisp_jax.parallel.runtime import Runtime


def in_int8(model: Decoder, runtime: Runtime, kind: type = nnx.Variable) -> Decoder:
    """Returns a copy of `model` whose layers' matrices are int8, if their variables are of `kind`.

    It shares all other weights with `model`, and can be neither trained nor saved.
    """
    model = copy_modules(model)
    parts = [
        own for _, own in nnx.iter_modules(model) if isinstance(own, Attention | DeltaNet | MLP)
    ]
    for name, linear in (child for part in parts for child in nnx.iter_children(part)):
        if name in ("in_proj_a", "in_proj_b"):  # A recurrence's gates, which are tiny.
            continue
        if isinstance(linear, Linear) and isinstance(weight := linear.weight, kind):
            values, scale = _quantised(weight.get_value(), weight.axes, runtime)
            linear.weight = weight.replace(values)
            linear.weight_scale = nnx.data(type(weight)(scale, axes=(*weight.axes[:-1], None)))
    return model


def _quantised(
    weight: Array, axes: tuple[str | None, ...], runtime: Runtime
) -> tuple[Array, Array]:
    if not isinstance(weight, jax.ShapeDtypeStruct):
        return _quantise(weight, axes, runtime)
    scale = runtime.abstract(runtime.dtype, (*weight.shape[:-1], 1), *axes[:-1])
    return runtime.abstract("int8", weight.shape, *axes), scale


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantise(weight: Array, axes: tuple[str | None, ...], runtime: Runtime) -> tuple[Array, Array]:
    outputs = range(weight.ndim - 1)
    rounded = qwix.quantize(
        weight.astype(jnp.float32), jnp.int8, channelwise_axes=outputs, scale_dtype=runtime.dtype
    )
    return runtime.constrain(rounded.qvalue, *axes), runtime.constrain(rounded.scale, *axes[:-1])
