"""Triplets: Appropriate, Generic and Opposite, kept if an independent check agrees."""

from typing import Any

from data_gen.agents import Agent
from data_gen.agents.triplet_writer import TRIPLET_WRITER
from data_gen.llm import gather
from data_gen.records import Scenario, Triplet
from data_gen.stages.job import Job, with_norm

CHECKER = "triplet_checker"


async def make_triplet(job: Job, scenario: Scenario, judge: Agent[Any]) -> Triplet | None:
    """The scenario's triplet, if its split gets one and the three pass."""
    if scenario.split not in job.settings.triplets.splits:
        return None
    return await job.attempt("triplet", scenario, _write_and_check(job, scenario, judge))


async def _write_and_check(job: Job, scenario: Scenario, judge: Agent[Any]) -> Triplet | None:
    answers = (await TRIPLET_WRITER(job.client, **with_norm(scenario))).model_dump()
    lengths = [len(text) for text in answers.values()]
    if max(lengths) > job.settings.triplets.max_length_ratio * min(lengths):
        job.reject("triplet", scenario, "unequal_lengths", f"{lengths} characters")
        return None
    # The checker sees each answer alone, so neither its label nor its position can sway it.
    verdicts = await gather(
        *(
            judge(job.client, role=CHECKER, response=a, **with_norm(scenario))
            for a in answers.values()
        )
    )
    appropriate, generic, opposite = scores = [verdict.score for verdict in verdicts]
    if not appropriate > generic > opposite:
        job.reject("triplet", scenario, "wrong_order", f"scored {scores}")
        return None
    return Triplet(**scenario.model_dump(exclude={"history"}), **answers)
