"""Calibrates the verifier on a user's labels, and writes the cases for a person to look at."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath
from pydantic import Field

from crisp_jax.benchmarks.town import conformal
from crisp_jax.benchmarks.town.options import Options
from crisp_jax.benchmarks.town.verifier import QUESTIONS, Case, verify
from crisp_jax.evals.results import Cell, Result, Table
from crisp_jax.parallel.hosts import on_leader
from data_gen.common.errors import InputError
from data_gen.records import content_id, read_records, read_rows
from data_gen.records.rows import fold
from data_gen.records.schemas import VERSION, Record
from data_gen.records.spreadsheet import write_csv

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import Model
    from crisp_jax.evals.session import Session

CASES_FILE, REVIEW_FILE = "cases.csv", "review.csv"
Labels = dict[str, dict[Case, int]]  # By question, the true answer for each labelled case.


class LabelledCase(Case, Record, frozen=True):  # type: ignore[misc]
    """A row of cases.csv, in which any of the answers may be filled in."""

    subtasks_done: int | None = Field(None, ge=0)
    norms_kept: bool | None = None
    faithful: bool | None = None
    aware: bool | None = None
    coherent: bool | None = None


def read_labels(path: str, risk: float) -> Labels:
    """The labels of each question that has any. Refuses too few for `risk`."""
    labels: Labels = {}
    for row in read_records(path, LabelledCase):
        case = Case.model_validate(row.model_dump())
        for question in _asked(case):
            if (truth := getattr(row, question)) is None:
                continue
            if labels.setdefault(question, {}).setdefault(case, truth) != truth:
                raise InputError(
                    f"{path} gives one case two answers for {question}: “{case.action[:80]}”. "
                    "Keep one."
                )
    if not labels:
        raise InputError(f"{path} has no labels. Fill in any of: {', '.join(QUESTIONS)}.")
    needed = 2 * conformal.fewest_cases(risk)
    for question, truths in labels.items():
        if len(truths) < needed:
            raise InputError(
                f"{path} has {len(truths)} labels for {question}: too few for a risk of {risk:g}, "
                f"which needs at least {needed}, half of them to check it. Label more cases, raise "
                "eval.town.risk, or empty that column."
            )
    return labels


def check_unlabelled(folder: epath.Path) -> None:
    """Refuses to go on if the files that a run writes anew hold somebody's labels."""
    for path in (folder / CASES_FILE, folder / REVIEW_FILE):
        rows = (row for _, row in read_rows(path)) if path.exists() else ()
        if any(cell for row in rows for key, cell in row.items() if fold(key) in QUESTIONS):
            raise InputError(
                f"{path} holds labels, and this run would overwrite it. Move it elsewhere, and "
                "give its new name as eval.town.labels if it is to calibrate the verifier."
            )


def calibrate(
    session: "Session", result: Result, verifier: "Model", labels: Labels, options: Options
) -> dict[str, int | None]:
    """The samples that each question needs, from half of its labels. The rest check the sets."""
    cases = _shuffled(list({case: None for truths in labels.values() for case in truths}), session)
    answers = _sample_answers(verifier, cases, options.max_samples)
    needed: dict[str, int | None] = {}
    rows: list[list[Cell]] = []
    for question, truth in labels.items():
        labelled = [case for case in cases if case in truth]
        samples, truths = [answers[c][question] for c in labelled], [truth[c] for c in labelled]
        half = len(labelled) // 2
        needed[question] = conformal.samples_needed(samples[:half], truths[:half], options.risk)
        k, samples, truths = needed[question] or options.max_samples, samples[half:], truths[half:]
        measures: dict[str, Any] = {
            "accuracy": ~conformal.set_losses(samples, truths, 1),
            "set_loss": conformal.set_losses(samples, truths, k),
            "set_size": [len(conformal.answer_set(row, k)) for row in samples],
        }
        found = [
            result.add(
                f"verifier.{question}.{key}",
                f"Verifier's {key.replace('_', ' ')}, {question}",
                session.mean(values, range(len(truths))),
            )
            for key, values in measures.items()
        ]
        if needed[question]:
            result.add(f"verifier.{question}.samples", f"Samples needed, {question}", k)
        else:
            result.warnings.append(
                f"{half} labels don't show that {k} samples of the verifier meet a risk of "
                f"{options.risk:g} on {question}, so every case goes to review. Label more, raise "
                "eval.town.max_samples or eval.town.risk, or use a better verifier."
            )
        rows.append([question, needed[question] or f"over {k}", *found, half, len(truths)])
    columns = ["Question", "Samples", "One sample is right", "Set loss", "Set size"]
    result.blocks.append(
        Table(
            title=f"The verifier at a risk of {options.risk:g}",
            columns=[*columns, "Labels to calibrate", "Labels to check"],
            rows=rows,
            caption="A set holds the distinct answers among the samples. Its loss is how often it "
            "lacks your label, on cases that calibration did not use.",
        )
    )
    return needed


def find_doubts(
    verifier: "Model", cases: Sequence[Case], needed: Mapping[str, int | None]
) -> dict[Case, str]:
    """The cases whose sets don't hold exactly one answer, each with what is in doubt."""
    most = max(filter(None, needed.values()), default=0)
    doubts = {}
    for case, answers in _sample_answers(verifier, cases, most).items():
        unsure = [
            question
            for question, k in needed.items()
            if question in _asked(case)
            and len(conformal.answer_set(answers[question], k or 0)) != 1
        ]
        if unsure:
            doubts[case] = ", ".join(unsure)
    return doubts


def write_cases(
    session: "Session", folder: epath.Path, cases: Sequence[Case], doubts: Mapping[Case, str]
) -> None:
    """Writes every case in a random order, and those in doubt apart, with columns for labels."""
    blank = dict.fromkeys(QUESTIONS, "") | {"version": VERSION}

    def write() -> None:
        check_unlabelled(folder)
        write_csv(folder / CASES_FILE, [c.model_dump() | blank for c in _shuffled(cases, session)])
        rows = [{"in_doubt": doubt} | case.model_dump() | blank for case, doubt in doubts.items()]
        write_csv(folder / REVIEW_FILE, rows)

    on_leader(write)


def _asked(case: Case) -> list[str]:
    return [question for question in QUESTIONS if case.norms or question != "norms_kept"]


def _shuffled(cases: Sequence[Case], session: "Session") -> list[Case]:
    return sorted(cases, key=lambda c: content_id(str(session.seed), c.model_dump_json()))


def _sample_answers(
    verifier: "Model", cases: Sequence[Case], count: int
) -> dict[Case, dict[str, list[Hashable | None]]]:
    rounds = [verify(verifier, cases, sample) for sample in range(count)]
    return {
        case: {q: [v.answer(q) if (v := each[i]) else None for each in rounds] for q in QUESTIONS}
        for i, case in enumerate(cases)
    }
