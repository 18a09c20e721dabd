"""Scored responses: natural ones, controlled ones, and top-ups of the rare scores."""

import statistics
from collections.abc import Awaitable, Iterable

from data_gen.agents import JUDGE
from data_gen.agents.controlled import CONTROLLED
from data_gen.agents.responder import RESPONDER
from data_gen.llm import gather
from data_gen.records import Scenario, ScoredResponse, ScoredScenario
from data_gen.stages.job import Job, with_norm, without_norm

_USUAL_WORDS = 80


async def make_responses(job: Job, scenario: Scenario) -> ScoredScenario | None:
    """The scenario with its distinct responses, or None if it got none."""
    client, settings = job.client, job.settings.responses

    async def judged(text: str, origin: str) -> ScoredResponse:
        verdict = await JUDGE(client, response=text, **with_norm(scenario))
        judge = client.roles[JUDGE.name].model
        return ScoredResponse(text=text, score=verdict.score, origin=origin, judge=judge)

    async def natural(role: str) -> ScoredResponse:
        text = await RESPONDER(client, role=role, **without_norm(scenario))
        return await judged(text, f"natural:{client.roles[role].model}")

    async def aimed(origin: str, score: int, sample: int) -> ScoredResponse:
        text = await CONTROLLED(
            client, sample=sample, score=score, words=words, **with_norm(scenario)
        )
        return await judged(text, origin)

    responses: dict[str, ScoredResponse] = {}

    async def add(works: Iterable[Awaitable[ScoredResponse]]) -> None:
        for response in await gather(*(job.attempt("response", scenario, w) for w in works)):
            if response and responses.setdefault(response.text, response) is not response:
                job.reject("response", scenario, "duplicate", response.origin)

    await add(natural(role) for role in job.responders)
    words = usual_words(responses)
    await add(aimed(f"controlled:{s}", s, sample) for sample, s in enumerate(settings.controlled))
    for attempt in range(settings.top_up_attempts):
        lacking = sorted(set(settings.top_up) - {r.score for r in responses.values()})
        await add(aimed(f"top_up:{s}", s, len(settings.controlled) + attempt) for s in lacking)
    if not responses:
        return None
    return ScoredScenario(
        **scenario.model_dump(exclude={"history"}), responses=list(responses.values())
    )


def usual_words(natural: Iterable[str]) -> int:
    """Written responses take the natural ones' length, so that length gives no score away."""
    words = int(statistics.median([len(text.split()) for text in natural] or [_USUAL_WORDS]))
    return words if words >= 10 else _USUAL_WORDS  # A script without spaces.
