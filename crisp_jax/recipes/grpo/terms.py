"""Finds what each term of `grpo.rewards` names: scorers, LLM judges and functions."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from etils import epath

from crisp_jax.config.rewards import CULTURE, GROUNDED
from crisp_jax.config.training import GrpoConfig
from crisp_jax.data.culture import listed, scorer_reads_culture, unseen_cultures
from crisp_jax.data.grouping import Example
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.recipes.calibrate import Calibrate
from crisp_jax.recipes.grpo.cohort import Cohort
from crisp_jax.rewards.calibration import Calibration
from crisp_jax.rewards.functions import Functions, RewardFunction, TextReward, load_function
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.training.context import RunContext
from data_gen.common.errors import InputError

# Takes each judge term's rubric by the term's name, and a folder for the judges' replies.
MakeJudges = Callable[[Mapping[str, str], epath.Path], TextReward]
_STAGE_OF = {CULTURE: "rm", GROUNDED: "ngs"}  # The terms whose scorers a workdir can train.


class RewardTerms:
    """The terms of one run's reward. No weights are loaded until `load_scorers`.

    Args:
        run: has the workdir's own scorers.
        grpo: has the terms.
        has_rationales: whether the policy's format has a rationale for NGS to read.
        make_judges: builds the LLM judges, which this package can't import.
        extra_rewards: functions that a Python caller adds to the reward.
    """

    def __init__(
        self,
        run: RunContext,
        grpo: GrpoConfig,
        *,
        has_rationales: bool,
        make_judges: MakeJudges,
        extra_rewards: Sequence[RewardFunction],
    ) -> None:
        self._run, self._grpo, self._has_rationales = run, grpo, has_rationales
        self._make_judges, self._extra_rewards = make_judges, extra_rewards

    @functools.cached_property
    def functions(self) -> Functions:
        terms = {term.name: [load_function(term.source)] for term in self._grpo.terms_of("python")}
        if self._extra_rewards:
            terms["extra"] = list(self._extra_rewards)
        return Functions(terms)

    @functools.cached_property
    def text_rewards(self) -> list[TextReward]:
        """The terms that the host computes from text: the judges', and then the functions'."""
        rubrics = {term.name: term.source for term in self._grpo.terms_of("judge")}
        judges = [self._make_judges(rubrics, self._run.workdir / "rubrics")] if rubrics else []
        return [*judges, self.functions] if self.functions.terms else judges

    def check(self, examples: Sequence[Example], coming: Collection[str]) -> None:
        """Refuses a term that can't be computed. `coming` is what earlier stages will train."""
        self._check_weights(examples, has_ngs="ngs" in coming or self._ngs() is not None)
        for reward in self.text_rewards:
            reward.fingerprints()
        for folder in self._further_models().values():
            folder.check()

    def scorer_folders(self, examples: Sequence[Example], policy: str) -> dict[str, ModelFolder]:
        """Returns each scorer by its term's name, as it was when that policy's training began.

        With a weight of 0, an NGS that is at hand is still run, for the logs.
        """
        found = {CULTURE: self._run.require("rm")} if self._grpo.terms_of("rm") else {}
        ngs = self._ngs()
        self._check_weights(examples, has_ngs=ngs is not None)
        if ngs and self._has_rationales and all(example.norm for example in examples):
            found[GROUNDED] = ngs
        found = {name: self._run.as_used_by(policy, folder) for name, folder in found.items()}
        return found | self._further_models()

    def calibrations(
        self, folders: Mapping[str, ModelFolder], calibrate: Calibrate
    ) -> dict[str, Calibration]:
        """Returns each reward model's calibration, which is fitted now if it has none."""
        found = {CULTURE: calibrate.stored(self._run)} if CULTURE in folders else {}
        further = {name: folder for name, folder in folders.items() if name not in _STAGE_OF}
        return found | {name: calibrate.of_another(self._run, f) for name, f in further.items()}

    def load_scorers(
        self,
        folders: Mapping[str, ModelFolder],
        calibrations: Mapping[str, Calibration],
        examples: Sequence[Example],
        cohort: Cohort,
    ) -> dict[str, Scorer]:
        """Returns the scorers by their terms' names. One of ours reads what it was trained on."""
        readings, scorers = self._run.readings, {}
        for name, folder in folders.items():
            wanted = readings[_STAGE_OF[name]]["culture"] if name in _STAGE_OF else None
            scorers[name] = Scorer(
                cohort.scorer(folder, self._run.runtime),
                calibration=calibrations.get(name),
                reads_culture=scorer_reads_culture(wanted, examples, folder),
                reads_answer=folder.reads("answer", readings["ngs"]["answer"] is not False),
            )
        return scorers

    def fingerprints(self, folders: Mapping[str, ModelFolder]) -> dict[str, str]:
        """Returns what a workdir stores of the scorers, the rubrics and the functions' names."""
        found = self.functions.fingerprints()
        for term, folder in folders.items():
            name = _STAGE_OF.get(term, term)
            found |= {name: folder.files.fingerprint(), f"{name}_folder": folder.fingerprint}
        for reward in self.text_rewards:
            found |= reward.fingerprints()
        return found

    def _ngs(self) -> ModelFolder | None:
        return self._run.find("ngs") if self._grpo.terms_of("ngs") else None

    def _further_models(self) -> dict[str, ModelFolder]:
        return {
            term.name: ModelFolder(term.source).require_labels(1, "a model in grpo.rewards")
            for term in self._grpo.terms_of("model")
        }

    def _check_weights(self, examples: Sequence[Example], *, has_ngs: bool) -> None:
        """Refuses a run with no reward, and a λ above 0 that has nothing to weigh."""
        weight = max((t.first or t.last for t in self._grpo.terms_of("ngs")), default=0)
        has_other_term = any(term.kind != "ngs" for term in self._grpo.terms)
        if not (weight or self._extra_rewards or has_other_term or self._grpo.distill_weight):
            raise InputError("GRPO has no reward. Add a term to --config.grpo.rewards.")
        for lack, holds in {
            "there is no NGS. Run `crisp train-ngs`, give grpo.ngs_model": has_ngs,
            "the data has no norms. Give scenario records": all(e.norm for e in examples),
            "a plain policy.format has no rationale. Change that": self._has_rationales,
        }.items():
            if weight and not holds:
                raise InputError(
                    f"The weight of ngs is {weight}, but {lack}, or take ngs out of "
                    "--config.grpo.rewards."
                )


def unseen_culture_notices(
    folders: Mapping[str, ModelFolder], examples: Sequence[Example]
) -> list[str]:
    """Returns a sentence for each scorer that wasn't trained on some of the examples' cultures."""
    notices = []
    for folder in folders.values():
        if unseen := unseen_cultures((example.culture for example in examples), folder):
            notices.append(f"{folder.name} wasn't trained on {listed(unseen)}.")
    return notices
