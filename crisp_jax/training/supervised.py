"""Trains on a fixed set of groups: the part that Bradley–Terry, NGS, SFT and DPO share."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from crisp_jax.data.buckets import plan_buckets
from crisp_jax.data.examples import fingerprint, held_out_places, in_split
from crisp_jax.data.pipeline import epoch_batches, feed, steps_per_epoch
from crisp_jax.models.decoder import Decoder, Tuning, split_trained, with_weights
from crisp_jax.models.folder import ModelFolder
from crisp_jax.run import Run
from crisp_jax.training.loop import Task, train
from crisp_jax.training.stage import Stage
from crisp_jax.training.supervised_step import Item, SupervisedStep
from crisp_jax.training.update import (
    Objective,
    Schedule,
    TrainState,
    UpdateOptions,
    Updater,
    initial_state,
    options_from,
)
from data_gen.errors import InputError

_log = logging.getLogger(__name__)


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
    examples = [item.example for item in items]
    if not in_split(examples, "train"):
        raise InputError(
            f"{run.data_path} leaves {name} nothing to train on: all is held out, or was cut "
            "until its pairs were identical. Add data, or raise max_response_length."
        )
    groups = [item.group for item in items if item.example.split == "train"]
    buckets = plan_buckets(
        groups, max_buckets=run.config.data.buckets, batch_size=section.batch_size
    )
    planned = section.epochs * steps_per_epoch(buckets, section.batch_size)
    last_step = section.steps or planned
    inputs = {"data": fingerprint(examples), "weights": source.files.fingerprint()}
    stage = Stage(run, name, inputs)
    if stage.is_finished(last_step):
        return stage.results

    with stage.running():
        cut = sum(item.group.cut for item in items)
        _log.info("%s: training %s on %d prompts", name, describe(source, section), len(groups))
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
        updater = Updater(model, objective, schedule, options_from(UpdateOptions, section), runtime)
        state = initial_state(params, run.config.seed, runtime)
        step = SupervisedStep(
            updater, state, training, section.batch_size, section.micro_batch_size
        )
        batches: Any = epoch_batches(buckets, batch_size=section.batch_size, seed=run.config.seed)

        def figures(state: TrainState, items: Sequence[Item]) -> dict[str, float]:
            return measure(with_weights(model, state.params), items) if items else {}

        def save_model(state: TrainState, folder: epath.Path) -> None:
            source.save(with_weights(model, state.params), folder, notes)

        task = Task(
            last_step=last_step,
            eval_every=section.eval_every,
            programs=step.programs,
            batches=lambda start: feed(
                lambda n: step.collate([training[i] for i in batches[n]]), start
            ),
            step=step,
            validate=lambda state: figures(state, validation),
            save_model=save_model,
        )
        state = train(task, state, stage)
        results = figures(state, test or validation) | {"cut_count": cut}
        return stage.finish(last_step, {f"{name}.{key}": value for key, value in results.items()})


def describe(source: ModelFolder, section: ConfigDict) -> str:
    """Says what part of a model is trained."""
    layers = source.arch.layers
    part = "all"
    if 0 < section.train_layers < layers:
        part = f"the top {section.train_layers} of the {layers} layers"
    return f"{'LoRA adapters on ' * bool(section.lora_rank)}{part} of {source.name}"
