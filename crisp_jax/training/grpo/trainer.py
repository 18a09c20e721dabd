"""Trains a policy by GRPO, against a calibrated reward model and NGS."""

import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from crisp_jax.data import planted
from crisp_jax.data.examples import Example, fingerprint, held_out_places, in_split
from crisp_jax.metrics import read_metrics
from crisp_jax.models.decoder import Tuning, Weights, split_trained, with_weights
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.run import Run
from crisp_jax.storage import write_text
from crisp_jax.training.calibrate import calibration_for
from crisp_jax.training.grpo.engine import check_minibatches
from crisp_jax.training.grpo.held_out import sample_held_out, summarise
from crisp_jax.training.grpo.step import GrpoStep, start
from crisp_jax.training.grpo.text import RewardFunction, Texts, reward_name
from crisp_jax.training.loop import Task, train
from crisp_jax.training.policy_text import policy_notes
from crisp_jax.training.stage import Stage
from crisp_jax.training.supervised import describe
from crisp_jax.training.update import TrainState, options_from
from data_gen.errors import InputError

SAMPLES_VERSION = 1
_log = logging.getLogger(__name__)


def train_grpo(
    config: ConfigDict, workdir: epath.PathLike, *, extra_rewards: Sequence[RewardFunction] = ()
) -> dict[str, float]:
    """Trains `workdir/policy`, and returns held-out figures from before and after.

    Args:
        config: see `crisp_jax.config`.
        workdir: holds the reward model and NGS, unless the config names others.
        extra_rewards: functions of (examples, outputs), whose values are added to the reward.
    """
    run, grpo = Run(config, workdir), config.grpo
    check_minibatches(grpo)
    examples, policy = run.dataset.prompts(), run.start_of("policy")
    rm, ngs = run.require_reward_model(), run.scorer("ngs")
    check_grounding(config, examples, has_ngs=ngs is not None)
    ngs = ngs if examples[0].norm and config.policy.format != "plain" else None
    if not in_split(examples, "train"):
        raise InputError(f"{run.data_path} has no prompt in its train split. Add some.")

    planned = -(-grpo.responses // (grpo.batch_size * grpo.group_size))
    last_step = grpo.steps or planned
    models = {"policy": policy, "rm": rm, "ngs": ngs}
    inputs = {name: model.files.fingerprint() for name, model in models.items() if model}
    inputs["data"] = fingerprint(examples)
    inputs["extra_rewards"] = ", ".join(map(reward_name, extra_rewards))
    stage = Stage(run, "policy", inputs)
    if stage.is_finished(last_step):
        return stage.results

    calibration = calibration_for(run)
    with stage.running():
        _log.info("grpo: training %s", describe(policy, grpo))
        texts = Texts(examples, config.policy, policy, [rm, ngs] if ngs else [rm], extra_rewards)
        step, state = start(
            config,
            run.runtime,
            texts,
            policy,
            sigmoid=calibration.sigmoid,
            steps=max(planned, last_step),
        )
        params = train(_task(step, last_step), state, stage).params
        del state
        results = _before_and_after(step, params, stage.folder)
        return stage.finish(last_step, {f"policy.{key}": value for key, value in results.items()})


def check_grounding(config: ConfigDict, examples: Sequence[Example], *, has_ngs: bool) -> None:
    """Refuses a λ above 0 that has nothing to weigh."""
    for lack, holds in {
        "there is no NGS. Run `crisp train-ngs`, give grpo.ngs_model": has_ngs,
        "the data has no norms. Give scenario records": all(e.norm for e in examples),
        "a plain policy.format has no rationale. Change that": config.policy.format != "plain",
    }.items():
        if config.grpo.ngs_weight and not holds:
            raise InputError(
                f"grpo.ngs_weight is {config.grpo.ngs_weight}, but {lack}, "
                "or set --config.grpo.ngs_weight=0."
            )


def _task(step: GrpoStep, last_step: int) -> Task:
    config = step.config

    def validate(state: TrainState) -> dict[str, Any]:
        places = held_out_places(step.texts.examples, "validation", config.grpo.eval_prompts)
        if not places:
            return {}
        samples = sample_held_out(step, state.params, places)
        return summarise(samples, check_planted=config.data.path == planted.NAME) | {
            "responses": int(state.step) * config.grpo.batch_size * config.grpo.group_size,
            "samples": samples[:: config.grpo.group_size][: config.logging.samples],
        }

    def save_model(state: TrainState, folder: epath.Path) -> None:
        notes = policy_notes(step.texts.format, config.policy)
        step.policy.save(with_weights(step.engine.model, state.params), folder, notes)

    return Task(
        last_step=last_step,
        eval_every=config.grpo.eval_every,
        programs=step.programs,
        batches=itertools.count,
        step=step,
        validate=validate,
        save_model=save_model,
        queues=False,
    )


def _before_and_after(step: GrpoStep, params: Weights, folder: epath.Path) -> dict[str, float]:
    """Compares the starting and the trained policy on held-out prompts, and keeps the samples."""
    shares = on_leader(lambda: [row.get("no_signal_share") for row in read_metrics(folder)])
    results = {
        "no_signal_share": float(np.mean([share for share in shares if share is not None])),
        "cut_count": step.texts.cut_count,
        "in_graph_rewards": int(step.on_device),
    }
    split = "test" if in_split(step.texts.examples, "test") else "validation"
    places = held_out_places(step.texts.examples, split, step.config.grpo.eval_prompts)
    if not places:
        return results
    samples = {
        "before": sample_held_out(step, _starting_weights(step), places),
        "after": sample_held_out(step, params, places, audit=step.on_device),
    }
    lines = []
    for when, rows in samples.items():
        figures = summarise(rows, check_planted=step.config.data.path == planted.NAME)
        for key, value in figures.items():
            name, dot, bound = key.partition(".")
            results[f"{name}_{when}{dot}{bound}"] = value
        lines += [json.dumps({"version": SAMPLES_VERSION, "when": when, **row}) for row in rows]
    on_leader(lambda: write_text(folder / "samples.jsonl", "\n".join(lines) + "\n"))
    return results


def _starting_weights(step: GrpoStep) -> Weights:
    tuning = options_from(Tuning, step.config.grpo)
    return split_trained(step.policy.load(step.runtime, tuning=tuning, seed=step.config.seed))[0]
