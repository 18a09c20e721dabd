"""Fits a reward model's calibration on validation scores, or on the base policy's rollouts."""

import dataclasses
import logging

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from crisp_jax.data.examples import Example, fingerprint, in_split
from crisp_jax.models.chat import Prompt
from crisp_jax.models.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.rewards.calibration import Calibration
from crisp_jax.rewards.scorer import score_groups, scorer_limits
from crisp_jax.run import Run
from crisp_jax.sampling.generator import Generator
from data_gen import records
from data_gen.errors import InputError

_log = logging.getLogger(__name__)


def calibrate_reward_model(config: ConfigDict, workdir: epath.PathLike) -> dict[str, float]:
    """Calibrates the reward model that GRPO will use, and returns the median and the scale.

    This workdir's own model keeps its calibration beside its weights. That of any other model
    goes to `workdir/calibration.json`.
    """
    run = Run(config, workdir)
    rm = run.require_reward_model()
    examples, weights = _examples(run), rm.files.fingerprint()
    path, data = _own_path(run, rm), _data_fingerprint(run, examples)
    calibration = Calibration.read(path) if path.exists() else None
    if calibration is None or (calibration.weights, calibration.data) != (weights, data):
        limits = scorer_limits(rm)
        groups = [rm.chat.encode_exchanges(*group, *limits) for group in _responses(run, examples)]
        _log.info("calibrate: scoring the responses to %d prompts", len(groups))
        scores = score_groups(rm.load(run.runtime), groups, run.runtime)
        flat = np.concatenate([[], *scores]).tolist()
        calibration = dataclasses.replace(Calibration.fit(flat, weights), data=data)
    calibration = _configured(calibration, config)
    on_leader(lambda: calibration.save(path))
    results = {
        "calibration.median": calibration.median,
        "calibration.scale": calibration.scale,
        "calibration.count": calibration.count,
    }
    run.record(results)
    return results


def calibration_for(run: Run) -> Calibration:
    """The stored calibration of GRPO's reward model, fitted first if there is none."""
    rm = run.require_reward_model()
    own, beside = _own_path(run, rm), rm.path / CALIBRATION_FILE
    source = run.config.calibration.source
    for path in (own, beside):
        if path.exists() and (stored := Calibration.load(path, rm)).data.startswith(source):
            return _configured(stored, run.config)
    calibrate_reward_model(run.config, run.workdir)
    return Calibration.load(own, rm)


def _own_path(run: Run, rm: ModelFolder) -> epath.Path:
    is_own = epath.Path(rm.name) == run.workdir / "rm"
    return (run.workdir / "rm" if is_own else run.workdir) / CALIBRATION_FILE


def _configured(calibration: Calibration, config: ConfigDict) -> Calibration:
    settings = {key: config.calibration[key] for key in ("method", "temperature", "floor")}
    return dataclasses.replace(calibration, **settings)


def _examples(run: Run) -> list[Example]:
    """The validation prompts, with their responses unless the policy is to write those."""
    if run.config.calibration.source == "rollouts":
        examples = run.dataset.prompts()
    elif any(map(run.dataset.has, (records.ScoredScenario, records.PreferencePair))):
        examples = run.dataset.comparisons()
    else:
        raise InputError(
            f"{run.data_path} has no responses to calibrate on. Give scored data, or set "
            "--config.calibration.source=rollouts."
        )
    if validation := in_split(examples, "validation"):
        return validation
    _log.warning("calibrate: the data is too small for a validation split; using all of it")
    return examples


def _data_fingerprint(run: Run, examples: list[Example]) -> str:
    """Where the scores come from: the source's name, then a hash."""
    config, parts = run.config, [fingerprint(examples)]
    if config.calibration.source == "rollouts":
        sampling = [config.grpo[key] for key in ("eval_prompts", "group_size", "temperature")]
        settings = repr([config.seed, *sampling, config.policy.to_dict()])
        parts += [run.start_of("policy").files.fingerprint(), settings]
    return f"{config.calibration.source} {records.content_id(*parts)}"


def _responses(run: Run, examples: list[Example]) -> list[tuple[Prompt, list[str]]]:
    config = run.config
    if config.calibration.source != "rollouts":
        return [(example.prompt, list(example.responses)) for example in examples]
    prompts = [example.prompt for example in examples[: config.grpo.eval_prompts or None]]
    policy = config.policy
    generator = Generator(
        run.start_of("policy").name,
        run.runtime,
        style=policy.format,
        instruction=policy.instruction,
    )
    outputs = generator.generate(
        prompts,
        n=config.grpo.group_size,
        seed=config.seed,
        temperature=config.grpo.temperature,
        max_tokens=policy.max_response_length,
        rationale_budget=policy.rationale_budget,
        max_prompt_length=policy.max_prompt_length,
    )
    return [
        (prompt, [output.answer for output in group if output.valid])
        for prompt, group in zip(prompts, outputs, strict=True)
    ]
