"""Counts the calls, tokens and dollars of a command, and trains, sends and stores nothing."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from crisp_jax.benchmarks.encounters import longest as encounters
from crisp_jax.benchmarks.town import longest as town
from crisp_jax.evals.dry_run import DryRunContext, DrySession
from crisp_jax.evals.runner import prepare
from crisp_jax.evals.usage import Usage, UsageMeter
from crisp_jax.models.io.sources import wants_hub_weights
from crisp_jax.recipes.grpo.recipe import TrainGrpo
from crisp_jax.recipes.recipe import Recipe
from crisp_jax.recipes.supervised import Supervised
from crisp_jax.training.context import RunContext
from crisp_jax.workdir.files import as_path
from crisp_jax.workflows.evaluation import Evaluate, open_session
from crisp_jax.workflows.grpo_calls import count_grpo
from crisp_jax.workflows.registry import choose_evaluations
from crisp_jax.workflows.runs import on_any_devices, open_run
from crisp_jax.workflows.trials import list_trials, trial_config, trials_of_part
from data_gen.common.files import files_in

# For the evaluations in which a reply decides the next call: the inputs that cause most calls.
_LONGEST: dict[str, Callable[[Any], Any]] = {"town": town.longest, "encounters": encounters.longest}


class Calls(NamedTuple):
    """What a command would ask of each model, if no reply were cached.

    Attributes:
        most: an upper bound, for each part of the command and each model.
        usual: an estimate, in the same order.
        notes: sentences on what is left out.
    """

    most: list[Usage]
    usual: list[Usage]
    notes: list[str]


def count_run(config: ConfigDict, workdir: epath.PathLike, stage: str | None = None) -> Calls:
    """Returns the calls that `config.stages` would make, or those of one `stage`."""
    return _count([(config, as_path(workdir))], stage)


def count_sweep(
    config: ConfigDict, workdir: epath.PathLike, *, part: int = 0, parts: int = 1
) -> Calls:
    """Returns the calls that all trials in one part of a sweep would make, summed."""
    trials = trials_of_part(list_trials(config), part, parts)
    return _count([(trial_config(config, t), as_path(workdir) / t.name) for t in trials], None)


def _count(runs: Sequence[tuple[ConfigDict, epath.Path]], stage: str | None) -> Calls:
    totals, notes = {most: UsageMeter(most=most) for most in (True, False)}, []
    for config, workdir in runs:
        with _rehearsal(config, workdir, stage) as (recipes, run):
            for most, total in totals.items():
                meter = UsageMeter(most=most, max_reasks=config.llm.max_reasks)
                found = [
                    note for recipe in recipes for note in _count_recipe(recipe, run, config, meter)
                ]
                notes += found if most else []
                for count in meter.counts:
                    total.add(count)
    return Calls(totals[True].counts, totals[False].counts, list(dict.fromkeys(notes)))


@contextlib.contextmanager
def _rehearsal(
    config: ConfigDict, workdir: epath.Path, stage: str | None
) -> Iterator[tuple[list[Recipe], DryRunContext]]:
    """Yields the checked recipes, and a context that writes to a scratch folder."""
    with contextlib.ExitStack() as stack:
        stack.callback(wants_hub_weights.reset, wants_hub_weights.set(False))
        scratch = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if (workdir / "splits").exists():
            (scratch / "splits").mkdir()
            for file in files_in(workdir / "splits"):
                file.copy(scratch / "splits" / file.name)
        own = on_any_devices(config)
        own.runtime.compilation_cache = ""
        settings, run = open_run(own, scratch)
        stages = [each for each in run.stages if each.name == stage] or settings.stages
        recipes = [settings.recipe(each) for each in stages]
        coming = {
            recipe.stage.leaves: _most_steps(recipe, run)
            for recipe in recipes
            if recipe.stage.trains
        }
        fields = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
        yield recipes, DryRunContext(**fields, stored=workdir, coming=coming)


def _most_steps(recipe: Recipe, run: RunContext) -> int:
    """Returns an upper bound on a trainer's last step, found without a tokenizer."""
    if isinstance(recipe, TrainGrpo):
        return recipe.planned_schedule(run).last_step
    if not isinstance(recipe, Supervised):
        return 0
    options, examples = recipe.config, recipe.examples(run.dataset)
    units = recipe.batch_units([example for example in examples if example.split == "train"])
    return options.steps or options.epochs * -(-units // options.batch_size)


def _count_recipe(
    recipe: Recipe, run: DryRunContext, config: ConfigDict, meter: UsageMeter
) -> list[str]:
    if isinstance(recipe, TrainGrpo):
        recipe.check(run, run.coming)
        meter.part = recipe.stage.name
        return count_grpo(recipe, run, config, meter)
    if not isinstance(recipe, Evaluate):
        return []
    session, chosen = open_session(config, run, DrySession, meter=meter), choose_evaluations(config)
    inputs, left_out = prepare(session, chosen)
    for name, prepared in inputs.items():
        meter.part = name
        chosen[name].run(session, _LONGEST[name](prepared) if name in _LONGEST else prepared)
    return [f"{name} is left out. {reason}" for name, reason in left_out.items()]
