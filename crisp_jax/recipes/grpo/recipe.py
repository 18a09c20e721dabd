"""Trains a policy by GRPO, against the terms of `grpo.rewards`."""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from crisp_jax.config.training import CalibrationConfig, GrpoConfig, PolicyConfig
from crisp_jax.data import planted
from crisp_jax.data.culture import (
    culture_notices,
    should_read_culture,
    trained_cultures,
    with_cultures,
)
from crisp_jax.data.examples import Dataset, fingerprint
from crisp_jax.data.grouping import Example, in_split
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.recipes.calibrate import Calibrate
from crisp_jax.recipes.grpo.cohort import Cohort
from crisp_jax.recipes.grpo.distillation import TeacherTemplate, teacher_folder, teaching
from crisp_jax.recipes.grpo.prompts import PolicyPrompts
from crisp_jax.recipes.grpo.rewards import RewardMix, failed_calls
from crisp_jax.recipes.grpo.schedule import Schedule
from crisp_jax.recipes.grpo.step import GrpoStep
from crisp_jax.recipes.grpo.task import GrpoTask
from crisp_jax.recipes.grpo.terms import MakeJudges, RewardTerms, unseen_culture_notices
from crisp_jax.recipes.policy_text import policy_notes
from crisp_jax.recipes.recipe import Recipe
from crisp_jax.recipes.start import changed_reading, check_start, describe
from crisp_jax.rewards.functions import RewardFunction
from crisp_jax.rewards.source import source_fingerprint
from crisp_jax.sampling.environment import Environment
from crisp_jax.sampling.open_environment import OpenEnvironment
from crisp_jax.statistics.metrics import Metrics
from crisp_jax.training.context import RunContext
from crisp_jax.training.loop import train
from crisp_jax.workdir.lineage import Branch
from crisp_jax.workdir.metrics import read_metrics
from crisp_jax.workdir.record import saved_steps
from crisp_jax.workdir.results import COLLAPSED, collapse_message
from crisp_jax.workdir.resuming import CODE
from data_gen.common.errors import InputError
from data_gen.records import content_id

# Takes the environment's own folder in the workdir, and the run's data.
MakeEnvironment = Callable[[epath.Path, Dataset], Environment]
_log = logging.getLogger(__name__)


class Scenes(NamedTuple):
    """The examples that the policy is asked, and the environment that answers it, if any."""

    examples: list[Example]
    environment: Environment | None


@dataclasses.dataclass(frozen=True)
class TrainGrpo(Recipe):
    grpo: GrpoConfig
    policy: PolicyConfig
    calibration: CalibrationConfig
    make_judges: MakeJudges
    make_environment: MakeEnvironment
    extra_rewards: Sequence[RewardFunction] = ()
    cohort: Cohort | None = None  # The runs that train together with this one.

    def scenes(self, run: RunContext) -> Scenes:
        if self.grpo.environment:
            environment = self.make_environment(run.workdir / "environment", run.dataset)
            return Scenes(run.dataset.with_splits(list(environment.scenes())), environment)
        examples = run.dataset.prompts()
        if self._reads_columns or self.extra_rewards:
            examples = run.dataset.with_columns(examples)
        return Scenes(examples, None)

    def check(self, run: RunContext, coming: Collection[str]) -> None:
        scenes = self.scenes(run)
        with_cultures(scenes.examples, self._reads_culture(scenes), "policy")
        self._terms(run).check(scenes.examples, coming)
        check_start(self.grpo, run, self.stage.leaves)
        if self.grpo.distill_weight:
            list(map(TeacherTemplate(self.grpo.teacher_prompt), in_split(scenes.examples, "train")))
            if folder := teacher_folder(self.grpo, self.policy, run.start_of(self.stage.leaves)):
                folder.check()
        self._branch(run)

    def inputs(self, run: RunContext) -> dict[str, str]:
        scenes, terms = self.scenes(run), self._terms(run)
        scorers = terms.scorer_folders(scenes.examples, self.stage.leaves)
        return self._fingerprints(run.start_of(self.stage.leaves), scenes, terms, scorers)

    def __call__(self, run: RunContext) -> dict[str, float]:
        grpo, seed, start = self.grpo, run.shared.seed, run.start_of(self.stage.leaves)
        scenes, terms = self.scenes(run), self._terms(run)
        examples = scenes.examples
        if not in_split(examples, "train"):
            raise InputError(f"{run.data_path} has no prompt in its train split. Add some.")
        scorer_folders = terms.scorer_folders(examples, self.stage.leaves)
        branch = self._branch(run)
        last_step = Schedule(grpo, branch).last_step
        inputs = self._fingerprints(start, scenes, terms, scorer_folders)
        folder = self.folder(run, inputs)
        if folder.is_finished(last_step) or (grpo.stop_after and COLLAPSED in folder.results):
            return folder.results

        calibrations = terms.calibrations(scorer_folders, self._calibrate)
        self._warn_if_no_ratio_moves()
        policy = self.policy.model_copy(update={"reads_culture": self._reads_culture(scenes)})
        prompts = PolicyPrompts(
            examples, policy, start, store=run.tokens, seed=seed, by_scene=run.shared.data.by_scene
        )
        # An environment may hide the culture on purpose, so only the config's False is noticed.
        notices = culture_notices(examples, self.policy.reads_culture is not False, "policy")
        notices += unseen_culture_notices(scorer_folders, examples) + grpo.idle_keys()
        notices += on_leader(lambda: branch.notices(inputs)) if branch else []
        if start.notes.get("format", prompts.format.style) != prompts.format.style:
            notices.append(
                f"{start.name} was trained to write the format {start.notes['format']}, and is now "
                f"asked for {prompts.format.style}. Its first outputs may be invalid."
            )
        started = folder.running(
            last_step,
            notices,
            in_bfloat16=run.runtime.dtype == "bfloat16",
            fixes=changed_reading([start, *scorer_folders.values()], prompts.cut_count),
        )
        opened = (
            OpenEnvironment(scenes.environment) if scenes.environment else contextlib.nullcontext()
        )
        with started, opened as environment:
            _log.info("grpo: training %s", describe(start, grpo))
            cohort = self.cohort or Cohort([grpo])
            scorers = terms.load_scorers(scorer_folders, calibrations, examples, cohort)
            starting_policy = functools.partial(cohort.starting_policy, start, grpo, run)
            # An environment may write other scenes for another run that has the same sampler.
            is_longest_known = not (environment and cohort.members[1:])
            taught, teacher_figures = None, {}
            if grpo.distill_weight:
                teacher = teacher_folder(grpo, policy, start)
                model = cohort.scorer(teacher, run.runtime) if teacher else None
                training = in_split(examples, "train")
                taught, cut = teaching(grpo, policy, start, prompts.format, training, model)
                teacher_figures = {"teacher_cut_count": cut}
            step = GrpoStep(
                grpo,
                policy,
                starting_policy(),
                RewardMix(grpo, scorers, terms.text_rewards),
                prompts.at,
                longest_prompt=prompts.longest if is_longest_known else policy.max_prompt_length,
                output_format=prompts.format,
                seed=seed,
                environment=environment,
                branch=branch,
                cohort=cohort,
                teaching=taught,
            )
            figures = {"cut_count": prompts.cut_count, **_prepare_scorers(step, examples, run)}
            figures |= teacher_figures
            notes = policy_notes(prompts.format, policy)
            task = GrpoTask(
                step,
                prompts,
                notes=notes | {"cultures": trained_cultures(examples, start)},
                folder=folder.folder,
                logging=run.shared.logging,
                is_planted=run.shared.data.path == planted.NAME,
            )
            train(task, folder, run)
            step.trainer.opt_state = ()  # Its memory now holds the starting policy.
            compared, metrics = task.compare_with_start(starting_policy)
            figures |= compared | on_leader(lambda: _totals(folder.folder, metrics))
            if task.collapse.has_collapsed:
                figures["collapsed_at"] = task.collapse.step
                _log.warning(collapse_message(task.collapse.step))
            return folder.finish(task.collapse.step or last_step, figures)

    def fit_calibrations(self, run: RunContext) -> None:
        """Fits and stores any that are missing, which the stage would otherwise do at its start."""
        terms = self._terms(run)
        folders = terms.scorer_folders(self.scenes(run).examples, self.stage.leaves)
        terms.calibrations(folders, self._calibrate)

    @property
    def _reads_columns(self) -> bool:
        grpo = self.grpo
        shows_columns = grpo.distill_weight and TeacherTemplate(grpo.teacher_prompt).columns
        return bool(grpo.terms_of("python") or shows_columns)

    @property
    def _calibrate(self) -> Calibrate:
        return Calibrate(self.stage, self.calibration, self.grpo, self.policy)

    def planned_schedule(self, run: RunContext) -> Schedule:
        """Returns the run's schedule, without checking that it can go on from its origin."""
        return Schedule(self.grpo, Branch.named(run.shared.init_from))

    def _branch(self, run: RunContext) -> Branch | None:
        """Returns the point that `init_from` says to go on from, if this run can."""

        def checked() -> dict[str, Any] | None:
            branch = Branch.named(run.shared.init_from)
            if branch is None:
                return None
            # Once this run has a checkpoint of its own, the one that it began with may go.
            if not saved_steps(run.workdir / self.stage.leaves / "checkpoints"):
                blocks = {"grpo": self.grpo.model_dump(), "policy": self.policy.model_dump()}
                branch.check(blocks | {"seed": run.shared.seed})
            if (last_step := Schedule(self.grpo, branch).last_step) <= branch.step:
                raise InputError(
                    f"This run would end at step {last_step}, and it branches at step "
                    f"{branch.step}. Raise grpo.steps or grpo.responses."
                )
            return dataclasses.asdict(branch)

        fields = on_leader(checked)
        return Branch(**fields) if fields else None

    def _terms(self, run: RunContext) -> RewardTerms:
        return RewardTerms(
            run,
            self.grpo,
            has_rationales=self.policy.format != "plain",
            make_judges=self.make_judges,
            extra_rewards=self.extra_rewards,
        )

    def _reads_culture(self, scenes: Scenes) -> bool:
        """An environment that writes its own scenes decides what they give away."""
        environment, setting = scenes.environment, self.policy.reads_culture
        if setting is None and environment and type(environment).scenes is not Environment.scenes:
            return False
        return should_read_culture(setting, scenes.examples)

    def _fingerprints(
        self,
        start: ModelFolder,
        scenes: Scenes,
        terms: RewardTerms,
        scorers: Mapping[str, ModelFolder],
    ) -> dict[str, str]:
        """Workdirs store these, under these keys."""
        found = {"policy": start.files.fingerprint(), "policy_folder": start.fingerprint}
        found |= terms.fingerprints(scorers) | {"data": fingerprint(scenes.examples)}
        environments = [type(scenes.environment)] if scenes.environment else []
        found[CODE] = source_fingerprint(*terms.functions.functions, *environments)
        if scenes.environment:
            found["environment"] = scenes.environment.fingerprint()
        if teacher := teacher_folder(self.grpo, self.policy, start):
            found |= {"teacher": teacher.files.fingerprint(), "teacher_folder": teacher.fingerprint}
        if self._reads_columns:
            rows = (json.dumps(e.columns, sort_keys=True, default=str) for e in scenes.examples)
            found["columns"] = content_id(*rows)
        return found

    def _warn_if_no_ratio_moves(self) -> None:
        grpo = self.grpo
        if grpo.objective != "grpo" and grpo.has_one_update:
            _log.warning(
                "grpo: with one update a rollout every ratio is 1, so %s trains as grpo does. Set "
                "grpo.minibatch_size or grpo.updates_per_rollout.",
                grpo.objective,
            )


def _prepare_scorers(
    step: GrpoStep, examples: Sequence[Example], run: RunContext
) -> dict[str, float]:
    """Tokenises the scorers' prompts, and returns the figures that say how they will read."""
    like, scorers = step.shapes(), step.reward.scorers.values()
    cut_count = sum(scorer.prepare(examples, like, run.tokens) for scorer in scorers)
    stays_on_devices = step.reward.stays_on_devices(like)
    path = "device path: ids never leave the graph" if stays_on_devices else "host path, by text"
    _log.info("grpo: rewards take the %s", path)
    return {"scorer_prompt_cut_count": cut_count, "in_graph_rewards": int(stays_on_devices)}


def _totals(folder: epath.Path, held_out: Metrics) -> dict[str, float]:
    """Returns figures over the whole run, from its log and from the last held-out samples."""
    rows, calls = read_metrics(folder), collections.Counter[str]()
    for row in (*rows, held_out):
        calls.update(failed_calls(row))
    shares = [row["no_signal_share"] for row in rows if "no_signal_share" in row]
    counts = {f"{name}_count": count for name, count in calls.items()}
    counts["logged_step_count"] = len(shares)
    counts["reply_cut_count"] = sum(row.get("reply_cut_count", 0) for row in rows)
    return {"no_signal_share": float(np.mean(shares)), **counts}
