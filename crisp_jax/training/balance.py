"""The loss that keeps a mixture's experts evenly used (Fedus et al., 2022).

    balance = mean over layers of E Σₑ fₑ pₑ

Here fₑ is how often a token chooses expert e, and pₑ its mean probability. Both are taken over all
the response tokens of a step, so that packing changes nothing. That takes a forward pass first, to
count f. Even routing gives the number of experts that a token chooses.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from crisp_jax.models.decoder import Decoder, copy_modules
from crisp_jax.models.experts import Routing
from crisp_jax.statistics.metrics import Mean


class Usage(NamedTuple):
    """What the first pass finds. Those of several microbatches are added."""

    routing: Routing
    loss: Mean


def recording(decoder: Decoder) -> Decoder:
    """Returns a copy that keeps the routing of each pass, for `recorded`."""
    decoder = copy_modules(decoder)
    decoder.routings = nnx.data([])
    return decoder


def recorded(decoder: Decoder) -> Routing:
    assert decoder.routings, "the loss never ran the model"
    return jax.tree.map(lambda *each: sum(each), *decoder.routings)


@jax.jit
def prices(usage: Usage, weight: ArrayLike) -> tuple[Float[Array, "layers E"], Mapping[str, Any]]:
    """Returns the weighted loss's slope in each sum of probabilities, and the loss as a metric.

    The slopes make up for the trainer's division of the gradient by the main loss's weight.
    """
    choices, probabilities = usage.routing
    (layers, E), tokens = choices.shape, jnp.maximum(probabilities[0].sum(), 1)
    slopes = E * choices / (layers * tokens**2)
    balance = Mean((slopes * probabilities).sum(), 1.0)
    return weight * slopes / usage.loss._replace(total=1.0).value, {"expert_balance": balance}
