"""How often each stage steps, validates and saves, from its config and its data."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence

from etils import epath

from crisp_jax.config.shared import CheckpointConfig
from crisp_jax.config.training import TrainerConfig
from crisp_jax.data.examples import Example, in_split
from crisp_jax.recipes.grpo.recipe import TrainGrpo
from crisp_jax.recipes.grpo.schedule import Schedule as GrpoSchedule
from crisp_jax.recipes.supervised import Supervised
from crisp_jax.training.context import RunContext
from crisp_jax.workdir.files import is_remote
from crisp_jax.workdir.lineage import Branch
from crisp_jax.workdir.results import Results
from crisp_jax.workflows.planning.plan import StepPlan
from crisp_jax.workflows.settings import Settings
from data_gen.common.errors import InputError


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One stage's.

    Attributes:
        steps: None if they follow from data that can't be read here.
        held_out_batches: those of one validation run.
        fault: the error with which the data would stop this stage, if any.
    """

    config: TrainerConfig
    saving: CheckpointConfig
    steps: int | None
    held_out_batches: int
    fault: str = ""

    def seconds(self, parts: Sequence[StepPlan]) -> dict[str, float]:
        """Returns the whole stage's time, given the parts of one step."""
        if self.steps is None:
            return {}
        training, saving = self.steps * sum(part.estimated_seconds for part in parts), self.saving
        # Two more runs on held-out prompts give the stage's final figures.
        validations = self._times(self.config.eval_every) + 2
        by_the_clock = training / 60 / saving.minutes if saving.minutes else 0
        checkpoints = max(self._times(saving.every), by_the_clock, 1)
        models = 1 + (self.steps // saving.snapshot_every if saving.snapshot_every else 0)
        return {
            "steps": training,
            "validation": validations
            * self.held_out_batches
            * sum(p.held_out_seconds for p in parts),
            "saving": sum(
                checkpoints * p.checkpoint_seconds + models * p.saving_seconds for p in parts
            ),
        }

    def _times(self, every: int) -> int:
        return math.ceil((self.steps or 0) / every) if every else 0


def schedules_of(settings: Settings) -> dict[str, Schedule]:
    """Returns the schedule of each stage that trains. Nothing in a bucket or on a hub is read."""
    found, path = {}, settings.shared.data.path
    with tempfile.TemporaryDirectory() as scratch:
        run = RunContext(settings.shared, None, Results(epath.Path(scratch), {}), (), {}, {})  # type: ignore[arg-type]
        for stage in settings.stages:
            recipe, examples, fault = settings.recipe(stage), None, ""
            if not isinstance(recipe, TrainGrpo | Supervised):
                continue
            branch = None
            try:
                if isinstance(recipe, TrainGrpo) and not is_remote(settings.shared.init_from):
                    branch = Branch.named(settings.shared.init_from)
                if not (is_remote(path) or path.startswith("hub:")):
                    examples = _examples(recipe, run)
            except InputError as error:
                fault = str(error)
            schedule = _schedule(recipe, branch, examples, settings.shared.checkpoint)
            found[stage.name] = dataclasses.replace(schedule, fault=fault)
    return found


def _examples(recipe: TrainGrpo | Supervised, run: RunContext) -> list[Example] | None:
    if isinstance(recipe, Supervised):
        return recipe.examples(run.dataset)
    return None if recipe.grpo.environment else run.dataset.prompts()


def _schedule(
    recipe: TrainGrpo | Supervised,
    branch: Branch | None,
    examples: list[Example] | None,
    saving: CheckpointConfig,
) -> Schedule:
    config = recipe.grpo if isinstance(recipe, TrainGrpo) else recipe.config

    def batches(own: Sequence[Example]) -> int:
        units = recipe.batch_units(own) if isinstance(recipe, Supervised) else len(own)
        return math.ceil(units / config.batch_size)

    steps: int | None = config.steps or None
    if isinstance(recipe, TrainGrpo):
        steps = GrpoSchedule(recipe.grpo, branch).own_steps
    elif examples is not None:
        steps = steps or recipe.config.epochs * batches(in_split(examples, "train"))
    if examples is None:
        return Schedule(config, saving, steps, math.ceil(config.eval_prompts / config.batch_size))
    held_out = in_split(examples, "validation")[: config.eval_prompts or None]
    return Schedule(config, saving, steps, batches(held_out))
