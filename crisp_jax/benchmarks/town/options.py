"""The keys of `eval.town`."""

from typing import Literal

from pydantic import BaseModel, Field

from crisp_jax.evals.interaction import Player


class Options(BaseModel, frozen=True, allow_inf_nan=False):
    protocol: Literal["ours", "paper"] = "ours"  # Whose clock, goals, pressure, norms and measure.
    path: str = ""  # The town file. Empty is the protocol's own.
    population: str = ""  # Rows of attribute, value, weight and source. Empty is the protocol's.
    norms: str = "starter"  # The norm records that the town file names.
    residents: int = Field(default=60, ge=2, le=1000)  # How many people live there.
    days: int = Field(default=24, ge=1, le=1000)  # For each model, each as another resident.
    steps: int = Field(default=24, ge=1, le=96)  # The most actions in a day.
    minutes: int = Field(default=30, ge=1, le=240)  # What one action takes.
    memory: int = Field(default=24, ge=0)  # How many of its latest steps the model recalls.
    company: int = Field(default=4, ge=1, le=20)  # The most other people in one scene.
    pressure: float = Field(default=0.3, ge=0, le=1)  # The chance that company urges a shortcut.
    writer: Player = "api"  # Paper: who writes the goals: a checkpoint, or llm.roles.town_writer.
    resident: Player = "api"  # Who plays the others: a checkpoint, or llm.roles.resident.
    verifier: Player = "api"  # Who scores the steps: a checkpoint, or llm.roles.town_verifier.
    labels: str = ""  # Your labelled copy of eval/town/cases.csv, to calibrate the verifier on.
    risk: float = Field(default=0.1, ge=0.001, lt=1)  # How often a set may lack the right verdict.
    max_samples: int = Field(default=8, ge=1, le=64)  # The most verdicts on one case.
    transcripts: int = Field(default=6, ge=0, le=200)  # Days shown in the report. The CSV has all.

    @property
    def follows_paper(self) -> bool:
        return self.protocol == "paper"
