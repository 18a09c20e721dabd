"""All of CRISP in one workdir, stage by stage."""

import functools
import logging
from collections.abc import Callable, Sequence

from etils import epath
from ml_collections import ConfigDict

from crisp_jax import evals
from crisp_jax.config import STAGES
from crisp_jax.evals.runner import check_evaluations
from crisp_jax.run import Run
from crisp_jax.training.bradley_terry import train_reward_model
from crisp_jax.training.calibrate import calibrate_reward_model
from crisp_jax.training.dpo import train_dpo
from crisp_jax.training.grpo.engine import check_minibatches
from crisp_jax.training.grpo.text import RewardFunction
from crisp_jax.training.grpo.trainer import check_grounding, train_grpo
from crisp_jax.training.ngs import train_ngs
from crisp_jax.training.sft import train_sft
from crisp_jax.training.stage import check_settings

_log = logging.getLogger(__name__)


def run_pipeline(
    config: ConfigDict, workdir: epath.PathLike, *, extra_rewards: Sequence[RewardFunction] = ()
) -> dict[str, float]:
    """Runs, or continues, each stage in `config.stages`, and returns all figures.

    `extra_rewards` go to `train_grpo`.
    """
    functions: dict[str, Callable[[ConfigDict, epath.PathLike], object]] = {
        "rm": train_reward_model,
        "ngs": train_ngs,
        "sft": train_sft,
        "dpo": train_dpo,
        "calibrate": calibrate_reward_model,
        "grpo": functools.partial(train_grpo, extra_rewards=extra_rewards),
        "eval": _evaluate_and_report,
    }
    run = Run(config, workdir)
    with run.sharing_dataset():
        check_stages(run)
        for stage in STAGES:
            if stage in config.stages:
                functions[stage](config, run.workdir)
    return run.results()


def _evaluate_and_report(config: ConfigDict, workdir: epath.PathLike) -> None:
    evals.evaluate(config, workdir)
    _log.info("The report is %s", evals.write_report([workdir]))


def check_stages(run: Run) -> None:
    """Finds what a late stage would refuse, before an early one takes hours."""
    config, stages = run.config, run.config.stages
    if "rm" in stages or "dpo" in stages:
        run.dataset.comparisons()
    if "ngs" in stages:
        run.dataset.groundings()
    if "sft" in stages:
        sft = config.sft
        run.dataset.demonstrations(min_score=sft.min_score, grounded_only=sft.grounded_only)
    if "grpo" in stages:
        check_minibatches(config.grpo)
        has_ngs = run.scorer("ngs") is not None or "ngs" in stages
        check_grounding(config, run.dataset.prompts(), has_ngs=has_ngs)
        if "rm" not in stages or config.grpo.reward_model:
            run.require_reward_model()
    for name in ("policy" if stage == "grpo" else stage for stage in stages):
        if name not in ("calibrate", "eval"):
            check_settings(run, name)
            run.start_of(name).chat.render("?")
    if "eval" in stages:
        check_evaluations(run)
