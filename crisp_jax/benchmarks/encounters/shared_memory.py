"""The paper's schedule: one memory for all of a culture's scenarios, met in a shuffled order.

A meeting reads the latest notes of the scenarios nearest to its own. Which meetings wrote those is
known beforehand, so all that don't wait for each other are played in one batch.
"""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crisp_jax.benchmarks.encounters.meetings import Cast, Course, Meeting
from crisp_jax.benchmarks.encounters.options import Options
from crisp_jax.benchmarks.encounters.scenarios import Encounter
from crisp_jax.evals.interaction.engine import Episode, play


class Visit(NamedTuple):
    """One meeting: a scenario's place in the list, and the episode, both from 0."""

    scenario: int
    episode: int


def nearest(
    encounters: Sequence[Encounter], vectors: np.ndarray, played: int, options: Options
) -> list[list[int]]:
    """For each scenario, those of its culture whose notes it reads, nearest first.

    Only the first `played` have notes, and each of those reads its own first.
    """
    cultures = np.array([each.culture for each in encounters])
    cosines = np.where(cultures[:, None] == cultures[:played], vectors @ vectors[:played].T, -2)
    np.fill_diagonal(cosines, 2)
    ranked = np.argsort(-cosines, axis=1, kind="stable")[:, : options.recalled].tolist()
    return [
        [j for j in own if row[j] >= options.least_similarity]
        for own, row in zip(ranked, cosines, strict=True)
    ]


def sources(
    neighbours: Sequence[Sequence[int]], played: int, episodes: int, seed: str
) -> dict[Visit, list[Visit]]:
    """Every meeting in the order of play, with the earlier ones whose notes it reads."""
    rng, latest, reads = random.Random(seed), dict[int, Visit](), {}
    for episode in range(episodes):
        for i in rng.sample(range(played), played):
            reads[Visit(i, episode)] = [latest[j] for j in neighbours[i] if j in latest]
            latest[i] = Visit(i, episode)
    for i in range(played, len(neighbours)):  # Held out: they read, and write nothing.
        reads[Visit(i, episodes)] = [latest[j] for j in neighbours[i]]
    return reads


def waves(reads: dict[Visit, list[Visit]]) -> list[list[Visit]]:
    """The meetings in groups, each of which reads only from earlier groups."""
    depth: dict[Visit, int] = {}
    for visit, earlier in reads.items():
        depth[visit] = 1 + max(map(depth.__getitem__, earlier), default=0)
    by_depth = depth.__getitem__
    return [list(own) for _, own in itertools.groupby(sorted(depth, key=by_depth), by_depth)]


@dataclasses.dataclass
class Learning:
    """One cast's way through the (encounter, language) `scenarios`, and its meetings so far."""

    cast: Cast
    scenarios: Sequence[tuple[Encounter, str]]
    reads: dict[Visit, list[Visit]]
    meetings: dict[Visit, Meeting] = dataclasses.field(default_factory=dict)

    def visit(self, visit: Visit) -> Episode[None]:
        encounter, language = self.scenarios[visit.scenario]
        earlier = [self.meetings[source] for source in self.reads[visit]]
        recalled = "\n\n".join(_entry(meeting) for meeting in earlier if meeting.notes)
        meeting = yield from self.cast.meet(encounter, encounter, language, recalled, visit.episode)
        if visit.episode < self.cast.options.episodes:
            own = earlier[0].notes if visit.episode else []
            yield from self.cast.remember(meeting, own, recalled, visit.episode)
        self.meetings[visit] = meeting

    def course(self, scenario: int) -> Course:
        """A held-out scenario's has its one meeting as `transfer`."""
        last = self.cast.options.episodes
        own = [self.meetings.get(Visit(scenario, episode)) for episode in range(last + 1)]
        return Course(
            *self.scenarios[scenario], list(filter(None, own[:last])), own[last], self.cast.run
        )


def play_together(learnings: Sequence[Learning], label: str) -> None:
    """Plays every meeting of each."""
    most_asks = 2 * learnings[0].cast.options.turns + 3
    rounds = list(itertools.zip_longest(*(waves(each.reads) for each in learnings), fillvalue=[]))
    for number, visits in enumerate(rounds, 1):
        episodes = [e.visit(v) for e, own in zip(learnings, visits, strict=True) for v in own]
        play(episodes, label=f"{label}, round {number} of {len(rounds)}", most_asks=most_asks)


def _entry(meeting: Meeting) -> str:
    earned = f"There you earned a reputation of {meeting.told_reputation}, from -1 to 1. You noted:"
    return "\n".join([f"Scene: {meeting.scene.setting}", earned, *meeting.notes])
