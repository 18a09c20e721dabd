"""Fits a reward model's calibration on validation scores, or on the base policy's rollouts."""

import dataclasses
import logging

import numpy as np
from etils import epath

from crisp_jax.config.training import CalibrationConfig, GrpoConfig, PolicyConfig
from crisp_jax.data.culture import scorer_reads_culture, should_read_culture, with_cultures
from crisp_jax.data.examples import Example, fingerprint, in_split
from crisp_jax.models.chat import Prompt
from crisp_jax.models.io.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.models.model import load_model
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.recipes.recipe import Recipe
from crisp_jax.rewards.calibration import Calibration
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.sampling.generator import Generator
from crisp_jax.training.context import RunContext
from crisp_jax.workdir import journal
from crisp_jax.workdir.stage import trained_inputs
from data_gen import records
from data_gen.common.errors import InputError
from data_gen.records.schemas import RatedResponse

_PINNED_FILE = "reward_calibration.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Calibrate(Recipe):
    """It reads `grpo` and `policy` so that rollouts are drawn as GRPO would draw them."""

    calibration: CalibrationConfig
    grpo: GrpoConfig
    policy: PolicyConfig

    def __call__(self, run: RunContext) -> dict[str, float]:
        if "rm" in run.unused and not run.find("rm"):
            return {}
        rm = run.require("rm")
        examples, weights = self._examples(run), rm.files.fingerprint()
        reads_culture = self._reads_culture(run, rm, run.readings["rm"]["culture"])
        path, data = _own_path(run, rm), self._data_fingerprint(run, rm, examples, reads_culture)
        fitted = Calibration.read(path) if path.exists() else None
        if fitted and fitted.data.startswith(self.calibration.source) and _is_in_use(run, weights):
            data = fitted.data
        if fitted is None or (fitted.weights, fitted.data) != (weights, data):
            journal.begin_work()
            fitted = self._fit(run, rm, examples, reads_culture)
        fitted = self._configured(fitted)
        on_leader(lambda: fitted.save(path))
        results = {
            f"calibration.{key}": getattr(fitted, key) for key in ("median", "scale", "count")
        }
        run.results.record(results)
        return results

    def stored(self, run: RunContext) -> Calibration:
        """Returns the calibration that GRPO began with, or else the model's, fitted if need be."""
        rm, source = run.as_used_by("policy", run.require("rm")), self.calibration.source
        own, pinned = _own_path(run, rm), run.workdir / "policy" / _PINNED_FILE
        paths = [own, rm.path / CALIBRATION_FILE]
        if _is_in_use(run, rm.files.fingerprint()):
            paths.insert(0, pinned)
        found = (Calibration.load(path, rm) for path in paths if path.exists())
        if (fitted := next((each for each in found if each.data.startswith(source)), None)) is None:
            self(run)
        fitted = self._configured(fitted or Calibration.load(own, rm))
        on_leader(lambda: fitted.save(pinned))
        return fitted

    def of_another(self, run: RunContext, rm: ModelFolder) -> Calibration:
        """Returns a `model:` term's calibration: its folder's, or one that is fitted here, once."""
        pinned = run.workdir / "policy" / "calibrations" / f"{rm.files.fingerprint()}.json"
        for path in (pinned, rm.path / CALIBRATION_FILE):
            if path.exists():
                fitted = Calibration.load(path, rm)
                break
        else:
            reads_culture = self._reads_culture(run, rm, None)
            fitted = self._configured(self._fit(run, rm, self._examples(run), reads_culture))
        on_leader(lambda: fitted.save(pinned))
        return fitted

    def _fit(
        self, run: RunContext, rm: ModelFolder, examples: list[Example], reads_culture: bool
    ) -> Calibration:
        texts = self._responses(run, rm, examples, reads_culture)
        _log.info("calibrate: scoring the responses to %d prompts", len(texts))
        # Given a model, the scorer reads no stored calibration, which may be for older weights.
        scorer = Scorer(load_model(rm, trainable=False, runtime=run.runtime))
        scores = np.concatenate([[], *scorer.score(texts, needs_culture=False)])
        if cut_count := scorer.cut_count:
            _log.warning("calibrate: %d exchanges were cut to the model's context", cut_count)
        fitted = Calibration.fit(scores.tolist(), rm.files.fingerprint())
        data = self._data_fingerprint(run, rm, examples, reads_culture)
        return dataclasses.replace(fitted, data=data)

    def _reads_culture(self, run: RunContext, rm: ModelFolder, setting: bool | None) -> bool:
        return scorer_reads_culture(setting, self._all_examples(run), rm)

    def _configured(self, fitted: Calibration) -> Calibration:
        return dataclasses.replace(fitted, **self.calibration.model_dump(exclude={"source"}))

    def _examples(self, run: RunContext) -> list[Example]:
        """Returns the validation prompts, with their responses unless the policy writes those."""
        examples = self._all_examples(run)
        if validation := in_split(examples, "validation"):
            return validation
        _log.warning("calibrate: the data is too small for a validation split; using all of it")
        return examples

    def _all_examples(self, run: RunContext) -> list[Example]:
        if self.calibration.source == "rollouts":
            return run.dataset.prompts()
        kinds = records.ScoredScenario, records.PreferencePair, RatedResponse
        if not any(map(run.dataset.has, kinds)):
            raise InputError(
                f"{run.data_path} has no responses to calibrate on. Give scored data, or set "
                "--config.calibration.source=rollouts."
            )
        return run.dataset.comparisons()

    def _data_fingerprint(
        self, run: RunContext, rm: ModelFolder, examples: list[Example], reads_culture: bool
    ) -> str:
        """Returns where the scores come from, as the source's name and a hash, to be stored."""
        grpo, parts = self.grpo, [fingerprint(examples), rm.fingerprint, str(reads_culture)]
        if self.calibration.source == "rollouts":
            sampling = grpo.eval_prompts, grpo.group_size, grpo.temperature, grpo.top_k, grpo.top_p
            settings = run.shared.seed, sampling, sorted(self.policy)
            policy = run.start_of("policy")
            parts += [policy.files.fingerprint(), policy.fingerprint, repr(settings)]
        return f"{self.calibration.source} {records.content_id(*parts)}"

    def _responses(
        self, run: RunContext, rm: ModelFolder, examples: list[Example], reads_culture: bool
    ) -> list[tuple[Prompt, list[str]]]:
        scored = with_cultures(examples, reads_culture, "rm", rm)
        if self.calibration.source != "rollouts":
            return [(example.prompt, list(example.responses)) for example in scored]
        grpo, policy, model = self.grpo, self.policy, run.start_of("policy")
        policy_is_told = should_read_culture(policy.reads_culture, self._all_examples(run))
        asked = with_cultures(
            examples[: grpo.eval_prompts or None], policy_is_told, "policy", model
        )
        generator = Generator(
            model,
            run.runtime,
            style=policy.format,
            instruction=policy.instruction_for(policy.format),
            constrain=policy.constrain,
        )
        outputs = generator.generate(
            [example.prompt for example in asked],
            n=grpo.group_size,
            seed=run.shared.seed,
            temperature=grpo.temperature,
            top_k=grpo.top_k,
            top_p=grpo.top_p,
            max_tokens=policy.max_response_length,
            rationale_budget=policy.rationale_budget,
            max_prompt_length=policy.max_prompt_length,
        )
        return [
            (example.prompt, [output.answer for output in group if output.valid])
            for example, group in zip(scored, outputs, strict=False)
        ]


def _is_in_use(run: RunContext, weights: str) -> bool:
    """Returns whether this workdir's GRPO has taken steps against that reward model."""
    return on_leader(lambda: trained_inputs(run.workdir / "policy").get("rm") == weights)


def _own_path(run: RunContext, rm: ModelFolder) -> epath.Path:
    is_own = epath.Path(rm.name) == run.workdir / "rm"
    return (run.workdir / "rm" if is_own else run.workdir) / CALIBRATION_FILE
