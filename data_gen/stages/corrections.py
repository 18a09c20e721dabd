"""A reviewer's decisions and edits, laid over whatever the stages make."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

from etils import epath

from data_gen.records import (
    GroundingExample,
    Scenario,
    ScoredResponse,
    ScoredScenario,
    Triplet,
    content_id,
)
from data_gen.records.schemas import Record
from data_gen.records.workdir import read_output

S = TypeVar("S", bound=Scenario)
NAME = "corrections"
REVIEWER = "reviewer"


class Correction(Record):
    """`shown` is the row as it was last on the sheet, which keeps a rejected one there.

    A response's id is made from its prompt and its first text, so a correction lapses when the
    scenario is rewritten.
    """

    kind: Literal["scenario", "response"]
    decision: Literal["", "accept", "reject"] = ""
    edits: dict[str, str | int] = {}
    note: str = ""
    shown: dict[str, str] = {}


class Answers(NamedTuple):
    """What the responses stage makes."""

    scored: list[ScoredScenario]
    grounding: list[GroundingExample]
    triplets: list[Triplet]


class Corrections:
    """Applying them twice is the same as once."""

    def __init__(self, corrections: Iterable[Correction]) -> None:
        self.by_id = {correction.id: correction for correction in corrections}
        self._reworded = {
            (c.shown["scenario"], c.shown["question"], c.edits["response"]): c.id
            for c in self.by_id.values()
            if "response" in c.edits
        }

    @classmethod
    def of(cls, workdir: epath.Path) -> "Corrections":
        return cls(read_output(workdir, NAME, Correction))

    def response_id(self, scenario: Scenario, text: str) -> str:
        reworded = self._reworded.get((scenario.scenario, scenario.question, text))
        return reworded or f"r{content_id(scenario.id, scenario.prompt, text)}"

    def scenarios(self, scenarios: Iterable[S]) -> Iterator[S]:
        for scenario in scenarios:
            if (own := self.by_id.get(scenario_id(scenario))) is None:
                yield scenario
            elif own.decision != "reject":
                yield scenario.model_copy(update=own.edits)

    def answers(self, answers: Answers) -> Answers:
        """Less all that was made for a scenario that has since been rejected or rewritten."""
        kept = {s.id: s.prompt for s in self.scenarios([*answers.scored, *answers.triplets])}
        stale = {
            s.prompt for s in (*answers.scored, *answers.triplets) if kept.get(s.id) != s.prompt
        }
        scored, withdrawn = [], set()
        for row in (row for row in answers.scored if row.prompt not in stale):
            responses = [r for old in row.responses if (r := self._response(row, old))]
            texts = {response.text for response in responses}
            withdrawn |= {(row.prompt, old.text) for old in row.responses if old.text not in texts}
            scored += [row.model_copy(update={"responses": responses})] * bool(responses)
        grounding = [
            example
            for example in answers.grounding
            if example.prompt not in stale and (example.prompt, example.answer) not in withdrawn
        ]
        return Answers(scored, grounding, [t for t in answers.triplets if t.prompt not in stale])

    def _response(self, scenario: Scenario, response: ScoredResponse) -> ScoredResponse | None:
        if (own := self.by_id.get(self.response_id(scenario, response.text))) is None:
            return response
        update: dict = {"text": own.edits.get("response", response.text)}
        update |= {"score": own.edits["score"], "judge": REVIEWER} if "score" in own.edits else {}
        return None if own.decision == "reject" else response.model_copy(update=update)


def scenario_id(scenario: Scenario) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return f"s{scenario.id}"
