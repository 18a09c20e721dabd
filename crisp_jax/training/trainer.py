"""The trainer: any Optax optimiser, and any loss over packed rows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from crisp_jax.data.inference import map_groups
from crisp_jax.data.packing import Load, Packer
from crisp_jax.models.decoder import Weights, split_trained, with_weights
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.heads import response_log_probs
from crisp_jax.models.memory import row_tokens
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Loss
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.statistics.metrics import Mean, Metrics
from crisp_jax.training import balance
from crisp_jax.training.groups import BatchShape, Group
from crisp_jax.training.packed_batch import PackedBatch, load_of
from crisp_jax.training.update import (
    GradientSum,
    add_gradients,
    apply_gradients,
    initial_opt_state,
    microbatch_gradients,
    microbatch_means,
    microbatch_usage,
)
from data_gen.common.errors import InputError

Data = Rollout | Sequence[Group] | PackedBatch


class Trainer:
    """Updates a model in place. It packs each batch into as many microbatches as memory needs.

    A step reuses the memory of the old weights, so arrays from an earlier `params` are deleted.
    On a pod, every host must make the same calls with the same data.

    Args:
        model: from `load_model`. Its `nnx.Param`s are trained.
        optimizer: any Optax transformation. It is given the gradient of the batch's mean loss.
        max_grad_norm: above 0, that gradient is first clipped to this global norm.
        balance_weight: above 0, the weight of a loss that keeps a mixture's experts evenly used.
            It costs one more forward pass, and is reported as "expert_balance".
        reserved_bytes: what other models and samplers hold on each chip during a step.

    Attributes:
        opt_state: the optimiser's state. Each weight's moments are sharded as it is.
        update_scale: multiplies the optimiser's updates. With an optimiser whose own rate is 1,
            this is a learning rate that can be set before each step and never recompiles.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        max_grad_norm: float = 0.0,
        balance_weight: float = 0.0,
        reserved_bytes: int = 0,
    ) -> None:
        params, self._frozen = split_trained(model.decoder)
        if not params:
            raise ValueError("The model has no weight to train. Load it with trainable=True.")
        if balance_weight and not any(kind.has_experts for kind in model.decoder.arch.kinds):
            raise InputError("This model has no experts to balance. Leave balance_weight at 0.")
        self.model, self.runtime, self.balance_weight = model, model.runtime, balance_weight
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.opt_state = initial_opt_state(optimizer, params, self._frozen, self.runtime)
        self.update_scale, self.reserved_bytes = 1.0, reserved_bytes
        # The bytes that the model and the optimiser's state keep on each chip.
        self.resident_bytes = bytes_per_chip((model.decoder, self.opt_state))
        self._packers: dict[tuple[Load, int], Packer] = {}

    @property
    def params(self) -> Weights:
        """The trained weights by their dotted names, as `Sampler.update_weights` takes them."""
        return self.model.params

    @params.setter
    def params(self, params: Weights) -> None:
        self.model.decoder = with_weights(self._frozen, params)

    def step(self, loss: Loss, data: Data, /, *args: Any, **kwargs: Any) -> Metrics:
        """Takes one optimiser step on all of `data`, and returns without waiting for the devices.

        If the loss or its gradient is not finite, nothing changes, and "skipped" is 1.

        Args:
            loss: is called as `loss(model, microbatch, *args, **kwargs)`, and returns a `Mean`, or
                a dict of them with one called "loss". Each function is compiled once, so define it
                outside your loop.
            data: a `Rollout`, a list of `Group`s, or what `pack` has made of either.
            *args, **kwargs: arrays or pytrees for the loss. New values don't recompile it.

        Returns:
            The loss's means over the batch, and "grad_norm", "skipped", "padding_share", "flops".
        """
        batch = data if isinstance(data, PackedBatch) else self.pack(data)
        total, metrics = self._sum_gradients(loss, batch, args, kwargs)
        update = self._update_program(total)
        self.params, self.opt_state, means = update.fn(*update.args, **update.static)
        flops = pass_flops(self._frozen, batch.groups, backward=True)
        return metrics + batch.metrics + Metrics(means, flops=flops)

    def evaluate(self, loss: Loss, data: Data, /, *args: Any, **kwargs: Any) -> Metrics:
        """Returns the loss's means over `data`, with no update. The arguments are `step`'s."""
        batch = data if isinstance(data, PackedBatch) else self.pack(data)
        args, kwargs = jax.tree.map(self._replicated, (args, kwargs))
        metrics = Metrics()
        for microbatch in batch.on_devices():
            means = microbatch_means(
                self.model.decoder, microbatch, args, kwargs, loss=loss, runtime=self.runtime
            )
            metrics += Metrics(means)
        return metrics

    def gradients(
        self, loss: Loss, data: Data, /, *args: Any, **kwargs: Any
    ) -> tuple[Weights, Metrics]:
        """Returns the gradient that `step` would use, before clipping, and the loss's means."""
        batch = data if isinstance(data, PackedBatch) else self.pack(data)
        (gradients, mean), metrics = self._sum_gradients(loss, batch, args, kwargs)
        factor = mean._replace(total=1.0).value
        return optax.tree.scale(factor, gradients), metrics + Metrics({"loss": mean})

    def pack(self, data: Rollout | Sequence[Group], shape: BatchShape | None = None) -> PackedBatch:
        """Lays a batch out in microbatches. For groups it uses no device, so any thread may do it.

        Args:
            data: a rollout, less its responses of length 0, or a list of groups.
            shape: for groups, the most that any batch will hold. By default it is this batch's own
                size, rounded up to powers of two, and each new shape is compiled when it comes.
        """
        if isinstance(data, Rollout):
            return PackedBatch.of_rollout(data, self._packer(load_of(data)))
        shape = shape or BatchShape.of(data, len(data)).rounded_up()
        return PackedBatch.of_groups(data, shape, self._packer(shape.load))

    def response_log_probs(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """Returns each response's total log-probability under the current weights, by group."""
        ids = [group.ids for group in groups]
        return map_groups(response_log_probs, self.model.decoder, ids, self.runtime)

    def pack_shapes(self, like: Rollout | BatchShape) -> PackedBatch:
        """Returns an abstract batch for `programs`, with each row length that `pack` may use."""
        load = load_of(like) if isinstance(like, Rollout) else like.load
        return PackedBatch.of_shapes(like, self._packer(load))

    def programs(
        self, loss: Loss, shapes: PackedBatch, /, *args: Any, **kwargs: Any
    ) -> Iterator[Program]:
        """Yields every program that `step` may run, to compile ahead or to plan with.

        Args:
            loss, *args, **kwargs: as for `step`. The arrays may be abstract.
            shapes: from `pack_shapes`.
        """
        yield from shapes.programs or ()
        prices = None
        if self.balance_weight:
            yield from (counting := list(self._usage_programs(loss, shapes, args, kwargs)))
            usage = counting[0].fn.eval_shape(*counting[0].args, **counting[0].static)
            prices = self.runtime.abstract("float32", usage.routing.choices.shape)
        yield from self._gradient_programs(loss, shapes, args, kwargs, prices)
        total = self._abstract_total()
        yield Program(add_gradients, (total, total), {})
        yield self._update_program(total)

    def _sum_gradients(
        self, loss: Loss, batch: PackedBatch, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[GradientSum, Metrics]:
        total, metrics, prices = None, Metrics(), None
        if self.balance_weight and batch.microbatches:
            counting = self._usage_programs(loss, batch, args, kwargs)
            usage = functools.reduce(optax.tree.add, (p.fn(*p.args, **p.static) for p in counting))
            prices, means = balance.prices(usage, self.balance_weight)
            metrics = Metrics(means)
        for program in self._gradient_programs(loss, batch, args, kwargs, prices):
            own, means = program.fn(*program.args, **program.static)
            metrics += Metrics(means)
            if total is not None:
                # Each microbatch in the devices' queue holds a whole gradient, so keep it short.
                jax.block_until_ready(total.loss)
            total = own if total is None else add_gradients(total, own)
            del own
        if total is None:  # No response has a loss. Momentum and weight decay still take a step.
            total = self.runtime.zeros_like(self._abstract_total())
        return total, metrics

    def _usage_programs(
        self, loss: Loss, batch: PackedBatch, args: tuple, kwargs: dict[str, Any]
    ) -> Iterator[Program]:
        args, kwargs = jax.tree.map(self._replicated, (args, kwargs))
        for microbatch in batch.on_devices():
            inputs = self.model.decoder, microbatch, args, kwargs
            yield Program(microbatch_usage, inputs, {"loss": loss, "runtime": self.runtime})

    def _gradient_programs(
        self, loss: Loss, batch: PackedBatch, args: tuple, kwargs: dict[str, Any], prices: Any
    ) -> Iterator[Program]:
        args, kwargs = jax.tree.map(self._replicated, (args, kwargs))
        params, static = self.params, {"loss": loss, "runtime": self.runtime}
        for microbatch in batch.on_devices():
            inputs = params, self._frozen, microbatch, args, kwargs, prices
            yield Program(microbatch_gradients, inputs, static)

    def _update_program(self, total: GradientSum) -> Program:
        scale = self.runtime.replicate(np.float32(self.update_scale))
        static = {
            "optimizer": self.optimizer,
            "max_grad_norm": self.max_grad_norm,
            "runtime": self.runtime,
        }
        inputs = self.params, self.opt_state, self._frozen, total, scale
        return Program(apply_gradients, inputs, static)

    def _abstract_total(self) -> GradientSum:
        scalar = self.runtime.abstract("float32")
        return GradientSum(self.params, Mean(scalar, scalar))

    def _replicated(self, value: Any) -> Any:
        is_placed = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
        return value if is_placed else self.runtime.replicate(value)

    def _packer(self, load: Load) -> Packer:
        key = load, self.reserved_bytes
        if key not in self._packers:
            resident = self.resident_bytes + self.reserved_bytes
            fits = row_tokens(self.model.decoder, resident, self.runtime, backward=True)
            self._packers[key] = Packer.for_load(load, fits, self.runtime)
        return self._packers[key]
