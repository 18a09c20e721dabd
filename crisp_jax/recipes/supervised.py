"""Training on fixed data: the part that the reward model, NGS, SFT and DPO share."""

import abc
import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from crisp_jax.config.training import SupervisedConfig
from crisp_jax.data.culture import (
    culture_notices,
    scene_of,
    should_read_culture,
    trained_cultures,
    with_cultures,
)
from crisp_jax.data.examples import Dataset, fingerprint, held_out_places
from crisp_jax.data.grouping import Example
from crisp_jax.data.pipeline import Epochs, feed, plan_epochs
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Loss
from crisp_jax.parallel.programs import Program
from crisp_jax.recipes.items import Item
from crisp_jax.recipes.recipe import Recipe
from crisp_jax.recipes.start import changed_reading, check_start, describe, load_for_training
from crisp_jax.statistics.metrics import Metrics
from crisp_jax.training.context import RunContext
from crisp_jax.training.groups import BatchShape
from crisp_jax.training.loop import Task, train
from crisp_jax.training.optimizers import make_trainer
from crisp_jax.training.packed_batch import PackedBatch
from crisp_jax.training.trainer import Trainer
from data_gen.common.errors import InputError
from data_gen.common.progress import shown

_log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """A recipe's data as ids.

    Attributes:
        items: of all splits.
        notes: how the model is prompted, which is saved with it.
        counts: are reported with the held-out figures.
        notices: a sentence for each setting that the data could not follow.
    """

    items: list[Item]
    notes: Mapping[str, Any]
    counts: Mapping[str, int] = {}
    notices: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Supervised(Recipe):
    """A subclass says which examples it trains on, how they are tokenised, and with which loss."""

    # The targets of its groups, each with its rank: 1 by response, and 2 by ordered pair.
    target_ranks: ClassVar[Mapping[str, int]] = {}

    @property
    def config(self) -> SupervisedConfig:
        """Its trainer's block of the config, which is the first that its stage reads."""
        return getattr(self, self.stage.reads[0])

    @abc.abstractmethod
    def loss(self) -> tuple[Loss, dict[str, float]]:
        """Returns the loss for `Trainer.step`, and its keyword arguments."""

    @abc.abstractmethod
    def examples(self, dataset: Dataset) -> list[Example]:
        """Returns the examples of all splits."""

    @abc.abstractmethod
    def encode(self, examples: Sequence[Example], start: ModelFolder, store: TokenStore) -> Encoded:
        """Returns the examples in the template and the ids of the starting model."""

    @abc.abstractmethod
    def measure(self, trainer: Trainer, items: Sequence[Item]) -> dict[str, float]:
        """Returns the figures of the trainer's model on some held-out items."""

    def doubts(self, figures: Mapping[str, float]) -> list[str]:
        """Returns a sentence for each way in which the final figures show nothing learned."""
        return []

    def load(self, start: ModelFolder, run: RunContext, encoded: Encoded) -> Model:
        """Returns the model to train."""
        labels = run.models[self.stage.leaves].labels
        return load_for_training(start, self.config, run, labels=labels)

    def with_starting_targets(
        self, trainer: Trainer, items: list[Item], trained: Iterable[Item]
    ) -> list[Item]:
        """Returns the items with any targets that come from the starting weights.

        `trained` yields the training items that the run will reach. Only their examples, and the
        held-out ones that are measured, need true values.
        """
        return items

    def batch_units(self, examples: Sequence[Example]) -> int:
        """Returns how many of the units that `batch_size` counts these make, with no tokenizer."""
        if self.config.batch_unit == "prompts":
            return len(examples)
        return sum(len(e.pairs or e.responses or e.rationales) for e in examples)

    def check(self, run: RunContext, coming: Collection[str]) -> None:
        self.examples(run.dataset)
        check_start(self.config, run, self.stage.leaves)

    def inputs(self, run: RunContext) -> dict[str, str]:
        start = run.start_of(self.stage.leaves)
        return _fingerprints(self.encoded(run, start).items, start)

    def __call__(self, run: RunContext) -> dict[str, float]:
        name, config, trains = self.stage.name, self.config, run.models[self.stage.leaves]
        _log.info("%s: preparing %s", name, run.shared.data.path)
        start = run.start_of(self.stage.leaves)
        encoded = self.encoded(run, start)
        training = self.training_items(encoded)
        epochs = self._epochs(run, training)
        last_step = config.steps or config.epochs * epochs.steps
        folder = self.folder(run, _fingerprints(encoded.items, start))
        if folder.is_finished(last_step):
            return folder.results

        examples = [item.example for item in encoded.items]
        cut_count = sum(item.cut_count for item in encoded.items)
        reads_culture = encoded.notes["reads_culture"]
        with folder.running(
            last_step,
            [*encoded.notices, *culture_notices(examples, reads_culture, trains.base)],
            in_bfloat16=run.runtime.dtype == "bfloat16",
            fixes=changed_reading([start], cut_count),
        ):
            run.keep_if_used(self.stage.leaves)
            if reads_culture and examples[0].culture:
                _log.info("%s: the model is told each prompt's culture", name)
            if cut_count:
                _log.info("%s: %d prompts or responses were cut to fit", name, cut_count)
            _log.info("%s: training %s for %d steps", name, describe(start, config), last_step)
            trainer = make_trainer(self.load(start, run, encoded), config)
            reached = _reached(training, epochs, last_step)
            items = self.with_starting_targets(trainer, encoded.items, reached)
            if items is not encoded.items:
                encoded = encoded._replace(items=items)
                training = self.training_items(encoded)
            task = SupervisedTask(self, trainer, encoded, training, epochs)
            train(task, folder, run)
            figures = task.figures("test") or task.figures("validation")
            return folder.finish(
                last_step, figures | {"cut_count": cut_count}, self.doubts(figures)
            )

    def training_items(self, encoded: Encoded) -> list[Item]:
        """Returns the train split, in the units that `batch_size` counts."""
        training = [item for item in encoded.items if item.example.split == "train"]
        if self.config.batch_unit == "prompts":
            return training
        return [row for item in training for row in item.as_rows()]

    def encoded(self, run: RunContext, start: ModelFolder) -> Encoded:
        """Returns the run's data as `start` reads it. The notes say which cultures it was told."""
        base, examples = run.models[self.stage.leaves].base, self.examples(run.dataset)
        reads_culture = should_read_culture(run.readings[base]["culture"], examples)
        if reads_culture and any(example.culture for example in examples):
            examples = with_cultures(examples, True, base, start)
        encoded = self.encode(examples, start, run.tokens)
        notes = {"reads_culture": reads_culture, "cultures": trained_cultures(examples, start)}
        return encoded._replace(notes={**encoded.notes, **notes})

    def _epochs(self, run: RunContext, training: Sequence[Item]) -> Epochs:
        if not training:
            raise InputError(
                f"{run.data_path} leaves {self.stage.name} nothing to train on: all is held out, "
                "or was cut until its pairs were identical. Add data, or raise max_response_length."
            )
        by_scene = run.shared.data.by_scene
        return plan_epochs(
            [item.group.ids for item in training],
            batch_size=self.config.batch_size,
            seed=run.shared.seed,
            scenes=[scene_of(item.example) for item in training] if by_scene else [],
            folder=run.workdir / self.stage.leaves,
        )


class SupervisedTask(Task):
    """Takes a recipe's steps. Each batch is packed while the devices work on the one before."""

    def __init__(
        self,
        recipe: Supervised,
        trainer: Trainer,
        encoded: Encoded,
        training: Sequence[Item],
        epochs: Epochs,
    ) -> None:
        self._recipe, self._encoded, self._epochs = recipe, encoded, epochs
        self.trainer, self.config, self.notes = trainer, recipe.config, encoded.notes
        planned = recipe.config.epochs * epochs.steps
        self.last_step = recipe.config.steps or planned
        self.schedule_steps = max(planned, self.last_step)
        self._loss, arguments = recipe.loss()
        self._arguments = trainer.runtime.replicate(arguments)
        self._groups = [item.group for item in training]
        self._shape = BatchShape.of(shown(self._groups, "sizing rows"), recipe.config.batch_size)
        self._batches: Iterator[PackedBatch] | None = None

    def programs(self) -> Iterable[Program]:
        shapes = self.trainer.pack_shapes(self._shape)
        return self.trainer.programs(self._loss, shapes, **self._arguments)

    def step(self, taken: int) -> Metrics:
        if self._batches is None:
            self._batches = feed(self._pack, taken)
        batch = next(self._batches)
        return self.trainer.step(self._loss, batch, **self._arguments) + Metrics(
            tokens=batch.tokens
        )

    def validate(self, taken: int) -> Mapping[str, Any]:
        return self.figures("validation")

    def figures(self, split: str) -> dict[str, float]:
        """Returns the model's figures on that split, or none if the data lacks it."""
        items = self._encoded.items
        places = held_out_places([item.example for item in items], split, self.config.eval_prompts)
        if not places:
            return {}
        figures = self._recipe.measure(self.trainer, [items[i] for i in places])
        return {**figures, **self._encoded.counts}

    def _pack(self, step: int) -> PackedBatch:
        return self.trainer.pack([self._groups[i] for i in self._epochs.batch(step)], self._shape)


def _reached(training: Sequence[Item], epochs: Epochs, last_step: int) -> Iterable[Item]:
    if last_step >= epochs.steps:
        return training
    return (training[i] for step in range(last_step) for i in epochs.batch(step))


def _fingerprints(items: Sequence[Item], start: ModelFolder) -> dict[str, str]:
    data = fingerprint([item.example for item in items])
    return {"data": data, "weights": start.files.fingerprint(), "folder": start.fingerprint}
