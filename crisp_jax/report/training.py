"""The report's sections on training: curves, and answers from before and after."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crisp_jax.evals.results import (
    Cell,
    Chart,
    Result,
    Series,
    Table,
    Transcript,
    Transcripts,
    Turn,
)
from crisp_jax.report.runs import StoredRun

_CURVES = {"loss": "loss", "pair_accuracy": "pair accuracy", "macro_f1": "macro-F1"}
_GRPO_CURVES = {
    "reward": "reward",
    "reward/culture": "cultural reward",
    "reward/grounded": "grounding reward",
    "compliance": "compliance",
    "kl": "KL from the start",
    "entropy": "entropy",
    "length": "output length",
    "invalid_share": "invalid outputs",
    "no_signal_share": "groups with no signal",
    "clip_share": "clipped tokens",
}
_MOST_POINTS = 150
_MOST_RUNS = 7  # One for each colour.
_SAMPLES, _CULTURES = 9, 3


def curves(runs: Sequence[StoredRun], titles: Mapping[str, str]) -> Result | None:
    """One run's train and validation curves, or several runs' curves in the same frames."""
    result = Result(
        title="Training", summary="Long curves are smoothed by averaging neighbouring steps."
    )
    if len(runs) > _MOST_RUNS:
        result.notes.append(f"The curves are those of the first {_MOST_RUNS} runs.")
    for stage, stage_title in titles.items():
        x_key, names = ("responses", _GRPO_CURVES) if stage == "policy" else ("step", _CURVES)
        for key, label in names.items():
            series = []
            for run in runs[:_MOST_RUNS]:
                found = [
                    _series(run.metrics.get(stage, []), kind, x_key, key)
                    for kind in ("train", "validation")
                ]
                found = [each for each in found if each.y]
                if len(runs) > 1:
                    found = [each.model_copy(update={"label": run.name}) for each in found[:1]]
                series += found
            if series:
                only = f" ({series[0].label})" if len(series) == len(runs) == 1 else ""
                x_label = "Sampled responses" if stage == "policy" else "Step"
                title = f"{stage_title}: {label}{only.replace(' (train)', '')}"
                result.blocks.append(
                    Chart(kind="lines", title=title, series=series, x_label=x_label)
                )
    if len(runs) == 1:
        figures = runs[0].figures.items()
        rows: list[list[Cell]] = [
            [key, f.estimate.value if key.endswith("count") else f.estimate]
            for key, f in figures
            if key.partition(".")[0] not in runs[0].results
        ]
        if rows:
            title = "What the trainers recorded"
            result.blocks.append(
                Table(title=title, columns=["Key", "Value"], rows=rows, folded=True)
            )
    return result if result.blocks else None


def _series(rows: list[dict[str, Any]], kind: str, x_key: str, key: str) -> Series:
    points = np.array([(r.get(x_key), r.get(key)) for r in rows if r["kind"] == kind], float)
    points = points.reshape(-1, 2)
    points = points[np.isfinite(points).all(1)]
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
    return Series.plain(kind, *points.T)


def samples(run: StoredRun) -> Result | None:
    """The first output of a few held-out prompts, in a few cultures, before and after GRPO."""
    by_prompt: dict[str, dict[Any, dict[str, dict[str, Any]]]] = {}
    for row in run.samples:
        cultures = by_prompt.setdefault(_text(row["prompt"]), {})
        cultures.setdefault(row.get("culture"), {}).setdefault(row["when"], row)
    if not by_prompt:
        return None
    count = _SAMPLES // min(_CULTURES, max(map(len, by_prompt.values())))
    prompts = list(by_prompt)[:: max(1, len(by_prompt) // count)][:count]
    transcripts = []
    for prompt, rows in ((p, r) for p in prompts for r in list(by_prompt[p].values())[:_CULTURES]):
        first = next(iter(rows.values()))
        turns = [Turn(speaker="Prompt", text=prompt)]
        turns += [_turn(when, rows[when]) for when in ("before", "after") if when in rows]
        opening = f"{prompt[:110]}…" if len(prompt) > 110 else prompt
        title = " · ".join(filter(None, [first.get("culture"), opening]))
        context = (
            f"The norm, which the policy never sees: {first['norm']}" if first.get("norm") else ""
        )
        transcripts.append(Transcript(title=title, context=context, turns=turns))
    return Result(
        title="Before and after",
        summary="Held-out prompts at even intervals, not picked for their answers.",
        blocks=[Transcripts(title="", transcripts=transcripts)],
    )


def _text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def _turn(when: str, row: dict[str, Any]) -> Turn:
    notes = [f"{key} {row[key]:.2f}" for key in ("reward", "grounded") if row.get(key) is not None]
    return Turn(
        speaker=when.title(),
        text=row.get("answer") or ("" if row.get("rationale") else row.get("text", "")),
        aside=row.get("rationale") or "",
        note=" · ".join(
            notes if row.get("valid") else ["invalid: no answer in the format, or cut off"]
        ),
    )
