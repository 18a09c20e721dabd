"""Runs evaluations, and stores what they find."""

import difflib
import functools
import logging
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from crisp_configs import differences
from crisp_jax.evals.config import Options
from crisp_jax.evals.registry import Evaluation, Unavailable, Untrained, evaluations
from crisp_jax.evals.report.runs import trained_settings
from crisp_jax.evals.results import Index, Result
from crisp_jax.evals.session import STAGES, Session
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.run import Run
from data_gen.errors import InputError
from data_gen.llm.config import checked
from data_gen.records.spreadsheet import write_csv

_log = logging.getLogger(__name__)


def evaluate(config: ConfigDict, workdir: epath.PathLike) -> dict[str, Result]:
    """Runs the evaluations in `config.eval.names`, or else all that have what they need.

    Each result is stored as WORKDIR/eval/NAME.json, and its figures join WORKDIR/results.json.
    Whatever was generated, scored or judged in this workdir before is not done again.
    On a pod, every host must call it.

    Returns:
        The results, by name.

    Raises:
        InputError: before any long work, if an input is wrong or a named evaluation can't run.
    """
    chosen = choose_evaluations(config)
    session = Session(Run(config, workdir))
    on_leader(lambda: _check_same_run(session.run))
    inputs, left_out = _prepare(session, chosen)
    on_leader(lambda: _write_index(session, list(chosen), left_out))
    session.run.record({})

    results = {}
    for name, prepared in inputs.items():
        _log.info("Evaluating %s", name)
        results[name] = chosen[name].run(session, prepared)
        _store(session, name, results[name])
    return results


def check_evaluations(run: Run) -> dict[str, str]:
    """Finds a missing key or a bad file before training, rather than after it.

    Returns:
        For each evaluation that will be left out whatever is trained, the reason.
    """
    return _prepare(Session(run), choose_evaluations(run.config), before_training=True)[1]


def choose_evaluations(config: ConfigDict) -> dict[str, Evaluation]:
    """Checks the `eval` block's values, and gives the evaluations that it asks for."""
    names, known = checked(Options, config.eval.to_dict(), "eval").names, evaluations()
    for name, evaluation in known.items():
        if evaluation.options and name in config.eval:
            checked(evaluation.options, config.eval[name].to_dict(), f"eval.{name}")
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(
                f"There is no evaluation {name!r}. Did you mean {nearest}? "
                "`crisp eval --list` shows them all."
            )
    return {n: e for n, e in known.items() if (n in names if names else e.automatic)}


def _prepare(
    session: Session, chosen: dict[str, Evaluation], *, before_training: bool = False
) -> tuple[dict[str, Any], dict[str, str]]:
    """By name, the inputs of those that can run, and why the others can't."""
    inputs, left_out = {}, {}
    for name, evaluation in chosen.items():
        try:
            inputs[name] = evaluation.prepare(session)
        except (Untrained, Unavailable) as reason:
            if before_training and isinstance(reason, Untrained):
                continue
            if session.config.eval.names or not isinstance(reason, Unavailable):
                raise InputError(f"{name} can't run. {reason}") from reason
            left_out[name] = str(reason)
    return inputs, left_out


def _check_same_run(run: Run) -> None:
    """Under another data path or base model, "held out" and "base" would be quietly wrong."""
    for stage in STAGES:
        if (run.workdir / stage / "config.json").exists():
            trained = trained_settings(run.workdir / stage)
            fixed: dict[str, Any] = {
                key: trained[key] for key in ("data", "planted", "init_from") if key in trained
            }
            if "policy" in trained:
                fixed["policy"] = {"model": trained["policy"]["model"]}
            if changes := differences(fixed, run.config.to_dict()):
                raise InputError(
                    f"{run.workdir / stage} was trained with other settings: {'; '.join(changes)}. "
                    "Give the same ones. To test on other data, set an evaluation's own path, "
                    "such as eval.normcompass.path."
                )


def _write_index(session: Session, names: list[str], left_out: dict[str, str]) -> None:
    seen = list(dict.fromkeys([*Index.load(session.folder).evaluations, *names]))
    Index(evaluations=seen, left_out=left_out, weights=session.weights).save(session.folder)


def _store(session: Session, name: str, result: Result) -> None:
    result.weights = session.weights
    result.warnings += [
        f"Requests with a text that was cut to fit {label}: {len(requests)}."
        for label, requests in session.cuts.items()
        if requests
    ]
    session.cuts.clear()
    for warning in result.warnings:
        session.once(warning, functools.partial(_log.warning, "%s: %s", name, warning))

    def write() -> None:
        result.save(session.folder / f"{name}.json")
        if result.rows:
            write_csv(session.folder / f"{name}.csv", result.rows)

    on_leader(write)
    # An earlier result may have had other models, whose figures would otherwise stay.
    session.run.record(result.numbers(name), replacing=f"{name}.")
