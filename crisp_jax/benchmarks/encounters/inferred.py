"""Compares the norms in a reflective learner's last notes with the character's true ones."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from crisp_jax.benchmarks.encounters.analyses import random_partners, word_similarity
from crisp_jax.benchmarks.encounters.meetings import Course
from crisp_jax.evals.interaction.engine import numbered
from crisp_jax.evals.results import Cell, Result, Table
from crisp_jax.statistics.estimates import mean_of_known
from data_gen.agents import Agent, NormMatch

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import Model
    from crisp_jax.evals.session import Session

MATCH = Agent(Path(__file__).with_name("encounter_match.jinja"), NormMatch)
_MEASURES = {"word_similarity": "shared words", "judged_similarity": "the judge"}


def add_inferred_norms(
    session: "Session", result: Result, judge: "Model", courses: Mapping[str, Sequence[Course]]
) -> None:
    """Each reflective learner's similarity to the true norms, beside that of random pairs."""
    rows: list[list[Cell]] = []
    for name, own in courses.items():
        norms, ids = [c.encounter.norms for c in own], [c.encounter.id for c in own]
        notes = [course.meetings[-1].notes for course in own]
        partners = random_partners([c.encounter.culture for c in own], norms, session.seed)
        true = _similarities(judge, norms, notes)
        chance = _similarities(judge, norms, [None if i is None else notes[i] for i in partners])
        for key, how in _MEASURES.items():
            parts = {
                "": true[key],
                ".baseline": chance[key],
                ".difference": true[key] - chance[key],
            }
            found = [
                result.add(
                    f"{name}.{key}{part}",
                    f"Similarity of inferred norms by {how}, {name} {part[1:]}".strip(),
                    session.mean(values, ids),
                )
                for part, values in parts.items()
            ]
            rows.append([name, how, *found])
    if rows:
        result.blocks.append(
            Table(
                title="Inferred norms against the true ones",
                columns=["", "Measured by", "Similarity", "Random pairs", "Difference"],
                rows=rows,
                caption="From 0 to 1: each true norm against the closest inferred one. A random "
                "pair takes the notes from another scenario, of the same culture if there is one.",
            )
        )


def _similarities(
    judge: "Model", norms: Sequence[Sequence[str]], notes: Sequence[Sequence[str] | None]
) -> dict[str, np.ndarray]:
    """For each scenario, the mean over its norms: 0 with empty notes, and NaN with None."""
    words = np.full((len(norms), max(map(len, norms))), math.nan)
    judged, asked = words.copy(), {}
    for i, (own, inferred) in enumerate(zip(norms, notes, strict=True)):
        for j, norm in enumerate(own):
            if inferred:
                words[i, j] = max(word_similarity(norm, note) for note in inferred)
                asked[i, j] = {"norm": norm, "inferred": numbered(inferred)}
            elif inferred is not None:
                words[i, j] = judged[i, j] = 0
    for place, match in zip(asked, judge.ask(MATCH, list(asked.values())), strict=True):
        judged[place] = match.score / 2 if match else math.nan
    return {"word_similarity": mean_of_known(words), "judged_similarity": mean_of_known(judged)}
