"""Questions that are answered with a label: the likeliest one, what went wrong, and F1."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel, Field

from crisp_jax.evals.comparison import Column, count_column
from crisp_jax.evals.results import Result
from crisp_jax.statistics.estimates import Estimate, bootstrap, mean_of_known
from crisp_jax.statistics.measures import f1
from data_gen.llm.choices import Weights

if TYPE_CHECKING:
    from crisp_jax.evals.session import Session

NO_LABEL = -1
Weighed = Sequence[Weights | None]


class Votes(BaseModel):
    """The options that CultureBank's evaluations share."""

    protocol: Literal["ours", "paper"] = "ours"  # Whose way of asking and scoring.
    votes: int = Field(default=10, ge=1, le=100)  # Where an endpoint gives no log-probabilities.

    @property
    def follows_paper(self) -> bool:
        return self.protocol == "paper"


def likeliest(weighed: Weighed) -> np.ndarray:
    """Each top label's index. NO_LABEL if none was given, and NaN if the call failed."""
    return np.array(
        [
            np.nan if w is None else np.argmax(w.probabilities) if w.probabilities else NO_LABEL
            for w in weighed
        ],
        float,
    )


def count_faults(result: Result, weighed: Mapping[str, Weighed]) -> dict[str, Column]:
    """Records votes, replies with no label and failed calls. Returns the columns worth showing."""
    kinds: dict[tuple[str, str], Callable[[Weights | None], bool]] = {
        ("from_votes", "From votes"): lambda w: bool(w and w.from_votes and w.probabilities),
        ("invalid", "No label given"): lambda w: bool(w and not w.probabilities),
        ("failed_calls", "Failed calls"): lambda w: w is None,
    }
    columns = {}
    for (key, label), applies in kinds.items():
        counts = {name: sum(map(applies, row)) for name, row in weighed.items()}
        column = count_column(result, key, label, counts)
        if any(counts.values()):
            columns[label] = column
    if "Failed calls" in columns:
        result.warnings.append("Some calls failed. No figure includes them.")
    return columns


def estimate_f1(
    session: "Session",
    truth: np.ndarray,
    said: np.ndarray,
    labels: Sequence[int],
    clusters: Sequence[Hashable],
) -> Estimate:
    """The mean F1 of those `labels` that occur, over the items whose `said` is not NaN."""
    kept = np.flatnonzero(~np.isnan(said))

    def mean_f1(drawn: np.ndarray) -> float:
        scores = [f1(truth[kept[drawn]], said[kept[drawn]], label) for label in labels]
        return float(mean_of_known(scores))

    resamples = session.settings.resamples
    return bootstrap(mean_f1, [clusters[i] for i in kept.tolist()], resamples=resamples)
