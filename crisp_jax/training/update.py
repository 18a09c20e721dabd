"""The trainer's compiled programs: a microbatch's gradient, their sum, and the update."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from crisp_jax.models.decoder import Decoder, Weights, named_weights, with_weights
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Loss, Microbatch
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.statistics.metrics import Mean
from crisp_jax.training.balance import Usage, recorded, recording


class GradientSum(NamedTuple):
    """The loss over some microbatches, and the gradient of its total. Neither is divided yet."""

    gradients: Weights
    loss: Mean


@jax.jit(static_argnames=("loss", "runtime"))
def microbatch_gradients(
    params: Weights,
    frozen: Decoder,
    batch: Microbatch,
    args: tuple,
    kwargs: Mapping[str, Any],
    prices: Array | None = None,
    *,
    loss: Loss,
    runtime: Runtime,
) -> tuple[GradientSum, dict[str, Mean]]:
    """Returns the loss with its gradient, and the loss's other means.

    With the `prices` of `balance.prices`, the gradient includes that of the balancing loss.
    """

    def total(params: Weights) -> tuple[ArrayLike, dict[str, Mean]]:
        decoder = with_weights(frozen, params)
        model = Model(decoder if prices is None else recording(decoder), runtime)
        means = _named_means(loss(model, batch.with_response_ids(), *args, **kwargs))
        balance = 0 if prices is None else (prices * recorded(model.decoder).probabilities).sum()
        return means["loss"].total + balance, means

    gradients, means = jax.grad(total, has_aux=True)(params)
    own = Mean._make(jnp.asarray(x, jnp.float32) for x in means.pop("loss"))
    return GradientSum(_laid_out(gradients, params, frozen, runtime), own), means


@jax.jit(static_argnames=("loss", "runtime"))
def microbatch_means(
    decoder: Decoder,
    batch: Microbatch,
    args: tuple,
    kwargs: Mapping[str, Any],
    *,
    loss: Loss,
    runtime: Runtime,
) -> dict[str, Mean]:
    """Returns the loss's means, from a forward pass alone."""
    return _named_means(loss(Model(decoder, runtime), batch.with_response_ids(), *args, **kwargs))


@jax.jit(static_argnames=("loss", "runtime"))
def microbatch_usage(
    decoder: Decoder,
    batch: Microbatch,
    args: tuple,
    kwargs: Mapping[str, Any],
    *,
    loss: Loss,
    runtime: Runtime,
) -> Usage:
    """Returns how a forward pass of the loss uses the experts."""
    model = Model(recording(decoder), runtime)
    own = _named_means(loss(model, batch.with_response_ids(), *args, **kwargs))["loss"]
    usage = Usage(recorded(model.decoder), own._replace(total=0.0))
    return jax.tree.map(lambda x: runtime.constrain(jnp.asarray(x, jnp.float32)), usage)


@jax.jit(donate_argnums=0)
def add_gradients(total: GradientSum, more: GradientSum) -> GradientSum:
    return jax.tree.map(jnp.add, total, more)


@jax.jit(
    static_argnames=("optimizer", "max_grad_norm", "runtime"),
    donate_argnames=("params", "opt_state"),
)
def apply_gradients(
    params: Weights,
    opt_state: optax.OptState,
    frozen: Decoder,
    total: GradientSum,
    update_scale: Array,
    *,
    optimizer: optax.GradientTransformation,
    max_grad_norm: float,
    runtime: Runtime,
) -> tuple[Weights, optax.OptState, dict[str, Mean]]:
    """Returns the new weights and optimiser state, or the old ones if anything is not finite."""
    loss, factor = total.loss.value, total.loss._replace(total=1.0).value
    norm = factor * optax.tree.norm(total.gradients)
    # Clipping joins the factor that makes the sum a mean. For Qwen3-0.6B on a CPU,
    # optax.clip_by_global_norm takes 15% more scratch memory here, and 31% more memory traffic.
    if max_grad_norm:
        factor *= jnp.minimum(1, max_grad_norm / norm)
    updates, new_state = optax.with_extra_args_support(optimizer).update(
        optax.tree.scale(factor, total.gradients), opt_state, params, value=loss
    )
    new_params = optax.apply_updates(params, optax.tree.scale(update_scale, updates))

    is_finite = jnp.isfinite(norm) & jnp.isfinite(loss)
    kept = optax.tree.where(is_finite, (new_params, new_state), (params, opt_state))
    params, opt_state = _laid_out(kept, params, frozen, runtime)
    figures = {"loss": loss, "grad_norm": norm, "skipped": 1.0 - is_finite}
    return params, opt_state, {name: Mean(value, 1.0) for name, value in figures.items()}


def initial_opt_state(
    optimizer: optax.GradientTransformation, params: Weights, frozen: Decoder, runtime: Runtime
) -> optax.OptState:
    """Returns the optimiser's first state, with each weight's moments sharded as it is."""

    def init(params: Weights) -> optax.OptState:
        # A state may hold the weights themselves, and one buffer can't be donated twice.
        return jax.tree.map(jnp.copy, optimizer.init(params))

    abstract = jax.tree.map_with_path(
        lambda path, x: runtime.abstract(x.dtype, x.shape, *_axes(path, x, params, frozen)),
        jax.eval_shape(init, params),
    )
    if runtime.planning:
        return abstract
    return jax.jit(init, out_shardings=jax.tree.map(lambda x: x.sharding, abstract))(params)


def _named_means(result: Any) -> dict[str, Mean]:
    means = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in means or not all(isinstance(mean, Mean) for mean in means.values()):
        raise TypeError(
            "A loss sees one microbatch at a time, so it must return Mean.of(values, weights), or "
            'a dict of such means with one called "loss". The trainer then divides once for all.'
        )
    return means


def _laid_out(tree: Any, params: Weights, frozen: Decoder, runtime: Runtime) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: runtime.constrain(x, *_axes(path, x, params, frozen)), tree
    )


def _axes(path: tuple, x: Array, params: Weights, frozen: Decoder) -> tuple[str | None, ...]:
    """Returns the logical axes of the weight that `x` is stored under, if it has that shape."""
    for step in path:
        name = getattr(step, "key", None)
        if name in params and params[name].shape == x.shape:
            return named_weights(frozen)[name].axes
    return ()
