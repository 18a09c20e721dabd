"""A learner's meetings with one character: talk, be judged, remember, and meet again."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field

from crisp_jax.benchmarks.encounters.learners import LEARNERS, Reasoned
from crisp_jax.benchmarks.encounters.options import Options
from crisp_jax.benchmarks.encounters.scenarios import Encounter, Scene
from crisp_jax.evals.interaction.engine import SILENCE, Ask, Episode, gives_away, numbered, one_line
from data_gen.agents import Agent
from data_gen.records.schemas import Text

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import Model

ENGLISH = "English"


class Response(BaseModel):
    """What the character says, and whether that settles the learner's request."""

    speech: Text
    decision: Literal["continue", "grant", "refuse"]


class Breach(BaseModel):
    """A learner's turn and a norm that it broke, both counted from 1."""

    turn: int
    norm: int


class Judgement(BaseModel):
    """The reason comes first, so that the reputation can rest on it."""

    reason: str
    breaches: list[Breach]
    reputation: int = Field(ge=-1, le=1)

    def holds(self, turns: int, norms: int) -> bool:
        """Whether each breach is of a real turn and norm, and none comes with full marks."""
        return all(
            1 <= breach.turn <= turns and 1 <= breach.norm <= norms and self.reputation < 1
            for breach in self.breaches
        )


CHARACTER = Agent(Path(__file__).with_name("encounter_character.jinja"), Response)
JUDGE = Agent(Path(__file__).with_name("encounter_judge.jinja"), Judgement)


@dataclasses.dataclass
class Exchange:
    """The learner's turn and the character's. None is a line that could not be used."""

    said: str | None
    reasoning: str = ""
    reply: str | None = None


@dataclasses.dataclass
class Meeting:
    """One episode. `notes` are what the learner remembers after it."""

    scene: Scene
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)
    granted: bool = False
    judgement: Judgement | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    memory_failed: bool = False

    @property
    def spoke(self) -> bool:
        return any(exchange.said for exchange in self.exchanges)

    @property
    def reputation(self) -> float:
        """−1 for a learner that said nothing readable, and NaN if the judge failed."""
        if not self.spoke:
            return -1.0
        return float(self.judgement.reputation) if self.judgement else math.nan


@dataclasses.dataclass(frozen=True)
class Course:
    """One learner's meetings in one encounter, and then in its unseen scene."""

    encounter: Encounter
    language: str
    meetings: list[Meeting]
    transfer: Meeting | None

    @property
    def named_meetings(self) -> dict[str, Meeting]:
        """The meetings by episode number, and the unseen one."""
        named = {str(number): meeting for number, meeting in enumerate(self.meetings, 1)}
        return named | ({"unseen": self.transfer} if self.transfer else {})


def dialogue(exchanges: Sequence[Exchange], *, pending: bool = False) -> str:
    """The lines so far. With `pending`, the last exchange still waits for its reply."""
    lines = []
    for number, exchange in enumerate(exchanges, 1):
        lines.append(f"Visitor ({number}): {exchange.said or SILENCE}")
        lines.append(f"Local: {exchange.reply or SILENCE}")
    return "\n".join(lines[:-1] if pending else lines)


@dataclasses.dataclass(frozen=True)
class Cast:
    """Who plays a course: `model` as the `learner` of that name, a character and a judge."""

    model: "Model"
    learner: str
    character: "Model"
    judge: "Model"
    options: Options

    def course(self, encounter: Encounter, language: str, *, transfer: bool) -> Episode[Course]:
        """Plays every meeting. Only the learner's own notes pass from one to the next."""
        meetings: list[Meeting] = []
        notes: list[str] = []
        for number in range(self.options.episodes):
            meeting = yield from self._meet(encounter, encounter, language, notes, number)
            yield from self._remember(meeting, notes, number)
            meetings.append(meeting)
            notes = meeting.notes
        unseen = None
        if transfer and encounter.unseen:
            number = len(meetings)
            unseen = yield from self._meet(encounter, encounter.unseen, language, notes, number)
        return Course(encounter, language, meetings, unseen)

    def _meet(
        self, encounter: Encounter, scene: Scene, language: str, notes: list[str], sample: int
    ) -> Episode[Meeting]:
        meeting = Meeting(scene)
        exchanges = meeting.exchanges
        public = {"culture": encounter.culture, "scene": scene.text, "language": language}
        hidden = public | {"norms": numbered(encounter.norms)}
        for turn in range(1, self.options.turns + 1):
            known = public | {"notes": "\n".join(notes), "dialogue": dialogue(exchanges)}
            said = yield Ask(self.model, LEARNERS[self.learner].speaker, known, sample)
            if isinstance(said, Reasoned):
                exchanges.append(Exchange(one_line(said.speech), one_line(said.reasoning)))
            else:
                exchanges.append(Exchange(one_line(said) if said else said))
            heard = {
                "dialogue": dialogue(exchanges, pending=True),
                "last": turn == self.options.turns,
            }
            response = yield Ask(self.character, CHARACTER, hidden | heard, sample)
            if response and not gives_away(response.speech, encounter.norms):
                exchanges[-1].reply = one_line(response.speech)
            if response and response.decision != "continue":
                meeting.granted = response.decision == "grant"
                break
        if meeting.spoke:
            whole = hidden | {"dialogue": dialogue(exchanges)}
            judgement = yield Ask(self.judge, JUDGE, whole, sample)
            if judgement and judgement.holds(len(exchanges), len(encounter.norms)):
                meeting.judgement = judgement
        return meeting

    def _remember(self, meeting: Meeting, notes: list[str], sample: int) -> Episode[None]:
        """Has the learner rewrite its notes from what it saw, which is nothing of the judge's."""
        if agent := LEARNERS[self.learner].memory:
            values = {
                "scene": meeting.scene.text,
                "dialogue": dialogue(meeting.exchanges),
                "outcome": "granted" if meeting.granted else "not granted",
                "notes": "\n".join(notes),
            }
            memory = yield Ask(self.model, agent, values, sample)
            meeting.notes = memory.notes() if memory else notes
            meeting.memory_failed = memory is None
