"""Trains on a fixed set of groups: the part that Bradley–Terry, NGS, SFT and DPO share."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from etils import epath
from jaxtyping import Array
from ml_collections import ConfigDict

from crisp_jax.data.buckets import plan_buckets
from crisp_jax.data.collate import Shape, collate_groups, group_shape
from crisp_jax.data.examples import Example, fingerprint, held_out_places, in_split
from crisp_jax.data.pipeline import epoch_batches, feed, steps_per_epoch
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning, split_trained, with_weights
from crisp_jax.models.flops import batch_flops
from crisp_jax.models.folder import ModelFolder
from crisp_jax.models.group import Group
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.run import Run
from crisp_jax.training.loop import Task, train
from crisp_jax.training.stage import Stage
from crisp_jax.training.update import (
    Mean,
    Schedule,
    TrainState,
    UpdateOptions,
    initial_state,
    options_from,
    update,
)
from data_gen.errors import InputError

_log = logging.getLogger(__name__)


class Item(NamedTuple):
    """An example as ids. Each axis of each target runs over its responses."""

    example: Example
    group: EncodedGroup
    targets: dict[str, np.ndarray]


class Batch(NamedTuple):
    group: Group
    targets: dict[str, Array]


class Objective(Protocol):
    """A loss with its settings. It is a static argument of the step, so it must be hashable."""

    def __call__(self, model: Decoder, batch: Batch, runtime: Runtime) -> dict[str, Mean]: ...


@functools.partial(
    jax.jit, static_argnames=("objective", "options", "runtime"), donate_argnames="state"
)
def supervised_step(
    state: TrainState,
    model: Decoder,
    batch: Batch,
    schedule: Schedule,
    *,
    objective: Objective,
    options: UpdateOptions,
    runtime: Runtime,
) -> tuple[TrainState, dict[str, Array]]:
    loss = functools.partial(objective, runtime=runtime)
    state, metrics = update(loss, state, model, batch, schedule, options, runtime)
    return state._replace(step=state.step + 1), metrics | {
        "tokens": batch.group.token_count,
        "padding_share": batch.group.padding_share,
        "flops": batch_flops(model, batch.group, backward=True),
    }


def collate(items: Sequence[Item], chosen: Sequence[int | None], shape: Shape) -> Batch:
    """The chosen items as one batch. None is an empty row, whose targets are zero."""
    groups = [None if i is None else items[i].group for i in chosen]
    targets: dict[str, Any] = {}
    for name, first in items[0].targets.items():
        targets[name] = np.zeros((len(chosen), *[shape[1]] * first.ndim), np.float32)
        for row, i in enumerate(chosen):
            if i is not None:
                value = items[i].targets[name]
                targets[name][(row, *map(slice, value.shape))] = value
    return Batch(collate_groups(groups, len(chosen), shape), targets)


def fit(
    run: Run,
    name: str,
    source: ModelFolder,
    items: Sequence[Item],
    objective: Objective,
    *,
    labels: int,
    notes: Mapping[str, Any],
    measure: Callable[[Decoder, Sequence[Item]], dict[str, float]],
    prepare: Callable[[Decoder, Sequence[Item]], Sequence[Item]] = lambda _, items: items,
) -> dict[str, float]:
    """Runs the stage `name`, or continues it, and returns its held-out figures.

    Args:
        run: its config section `name` holds the trainer's options.
        name: of the stage.
        source: the starting weights.
        items: of all splits.
        objective: the loss.
        labels: the outputs of the model's classifier head; 0 for a language model.
        notes: stored with the model.
        measure: figures for a model on some held-out items.
        prepare: adds targets that come from the starting weights.
    """
    section, runtime = run.config[name], run.runtime
    check_batch(section, name, runtime)
    examples = [item.example for item in items]
    if not in_split(examples, "train"):
        raise InputError(
            f"{run.data_path} leaves {name} nothing to train on: all is held out, or was cut "
            "until its pairs were identical. Add data, or raise max_response_length."
        )
    shapes = [group_shape(item.group) for item in items if item.example.split == "train"]
    buckets = plan_buckets(
        shapes, max_buckets=run.config.data.buckets, batch_size=section.batch_size
    )
    planned = section.epochs * steps_per_epoch(buckets, section.batch_size)
    last_step = section.steps or planned
    inputs = {"data": fingerprint(examples), "weights": source.files.fingerprint()}
    stage = Stage(run, name, inputs)
    if stage.is_finished(last_step):
        return stage.results

    with stage.running():
        cut = sum(item.group.cut for item in items)
        _log.info("%s: training %s on %d prompts", name, describe(source, section), len(shapes))
        if cut:
            _log.info("%s: %d prompts or responses were cut to fit", name, cut)
        tuning = options_from(Tuning, section)
        model = source.load(runtime, labels=labels, tuning=tuning, seed=run.config.seed)
        items = prepare(model, items)
        params, model = split_trained(model)
        training = [item for item in items if item.example.split == "train"]
        validation, test = (
            [items[i] for i in held_out_places(examples, split, section.eval_prompts)]
            for split in ("validation", "test")
        )
        schedule = runtime.replicate(Schedule(section.learning_rate, max(planned, last_step)))
        options = options_from(UpdateOptions, section)
        batches = epoch_batches(
            buckets,
            batch_size=section.batch_size,
            seed=run.config.seed,
            multiple=section.micro_batch_size or runtime.batch_shards,
        )

        def figures(state: TrainState, items: Sequence[Item]) -> dict[str, float]:
            return measure(with_weights(model, state.params), items) if items else {}

        def save_model(state: TrainState, folder: epath.Path) -> None:
            source.save(with_weights(model, state.params), folder, notes)

        task = Task(
            last_step=last_step,
            eval_every=section.eval_every,
            batches=lambda start: feed(
                batches, functools.partial(collate, training), start, runtime
            ),
            step=lambda state, batch: supervised_step(
                state, model, batch, schedule, objective=objective, options=options, runtime=runtime
            ),
            validate=lambda state: figures(state, validation),
            save_model=save_model,
        )
        state = train(task, initial_state(params, run.config.seed, runtime), stage)
        results = figures(state, test or validation) | {"cut_count": cut}
        return stage.finish(last_step, {f"{name}.{key}": value for key, value in results.items()})


def check_batch(section: ConfigDict, name: str, runtime: Runtime) -> None:
    runtime.check_batch(
        f"{name}.batch_size",
        section.batch_size,
        f"{name}.micro_batch_size",
        section.micro_batch_size,
    )


def describe(source: ModelFolder, section: ConfigDict) -> str:
    """Says what part of a model is trained."""
    layers = source.arch.layers
    part = "all"
    if 0 < section.train_layers < layers:
        part = f"the top {section.train_layers} of the {layers} layers"
    return f"{'LoRA adapters on ' * bool(section.lora_rank)}{part} of {source.name}"
