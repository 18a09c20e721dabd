"""The report's main figures, as text."""

from etils import epath

from crisp_jax.evals.report.overview import Card, cards
from crisp_jax.evals.report.page import format_number
from crisp_jax.evals.report.runs import read_runs
from crisp_jax.storage import as_path


def summary(workdir: epath.PathLike) -> str:
    """A line for each figure at the top of the report, for a run or each trial of a sweep."""
    runs, _ = read_runs([as_path(workdir)])
    return "\n\n".join("\n".join([run.name, *map(_line, cards(run))]) for run in runs)


def _line(card: Card) -> str:
    value, low, high = (
        format_number(getattr(card.estimate, part), card.estimate, counts=False)
        for part in ("value", "low", "high")
    )
    interval = "" if card.estimate.low is None else f"  (95% interval {low} to {high})"
    return f"  {card.key:<40}{value}{interval}".replace("−", "-")
