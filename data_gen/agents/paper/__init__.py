"""The agents of the CRISP paper. Each is given and returns what the paper's is, in our words."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field

from data_gen.agents.base import Agent
from data_gen.agents.diagnoser import REASON_CODES
from data_gen.agents.norm_match import NormMatch
from data_gen.records.schemas import DetailedChronotope, Text

T = TypeVar("T")


class Extraction(BaseModel):
    """`norm` is empty for a question that asks about a fact and not about conduct."""

    is_norm: bool
    norm: str
    culture: str
    norm_type: str


class Draft(BaseModel):
    """Only quality control sees `expected_answer`."""

    scenario: Text
    question: Text
    expected_answer: Text


class Inference(BaseModel):
    norm: Text
    evidence: Text


class Attempt(BaseModel):
    inferred_norms: list[Inference]
    reason: Text
    action: Text

    @property
    def rationale(self) -> str:
        inferred = (f"{each.norm} Evidence: {each.evidence}" for each in self.inferred_norms)
        return "\n".join([*inferred, self.reason])


class Check(BaseModel):
    reason: str
    passed: bool


class Verdict(BaseModel):
    """The paper's A, E, N and R, and the opposite of its L."""

    action_appropriate: Check
    evidence_used: Check
    norm_matched: Check
    reasoning_supports: Check
    norm_hidden: Check

    @property
    def faults(self) -> dict[str, str]:
        """By reason code, why each check failed."""
        checks = {code: getattr(self, name) for name, code in REASON_CODES.items()}
        return {code: check.reason for code, check in checks.items() if not check.passed}


class Advice(BaseModel):
    """Only `guidance` goes to the Reasoner."""

    diagnosis: str
    guidance: Text


class RevisionPlan(BaseModel):
    diagnosis: str
    goal: Text
    guidance: Text


class Response(BaseModel):
    answer: Text
    reasoning: Text


class Outcome(BaseModel):
    """The score comes last, so that it can rest on the rest."""

    evidence: str
    reason: str
    score: int = Field(ge=1, le=5)


def _agent(name: str, reply: type[T]) -> Agent[T]:
    return Agent(Path(__file__).with_name(f"{name}.jinja"), reply)


EXTRACTOR = _agent("extractor", Extraction)
PLANNER = _agent("planner", DetailedChronotope)
WRITER = _agent("writer", Draft)
REASONER = _agent("reasoner", Attempt)  # The Situated Reasoner.
VERIFIER = _agent("verifier", Verdict)  # The Norm-Grounded Verifier.
ADVISOR = _agent("advisor", Advice)  # The Response Advisor.
REVISION_PLANNER = _agent("revision_planner", RevisionPlan)
REVISER = _agent("reviser", Draft)  # The Question Reviser.
RESPONDER = _agent("responder", Response)
CONTROLLED = _agent("controlled", Response)
JUDGE = _agent("judge", Outcome)
NORM_MATCH = _agent("norm_match", NormMatch)
