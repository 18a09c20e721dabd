"""Responses with their reasoning: the judge scores the answers, and Norm Match the reasoning."""

import random
from collections.abc import Awaitable, Iterable

from data_gen.agents import paper
from data_gen.llm import gather
from data_gen.records import GroundingExample, Scenario, ScoredResponse, ScoredScenario
from data_gen.stages.job import Job, with_norm, without_norm
from data_gen.stages.responses import usual_words

_RIGHT = 4  # From this score on, the decisive action is right.


async def answer(
    job: Job, scenario: Scenario
) -> tuple[ScoredScenario | None, list[GroundingExample]]:
    """The scenario with its distinct responses, if it got any, and its grounding examples."""
    client, settings, hidden = job.client, job.settings.responses, with_norm(scenario)

    async def judged(response: paper.Response, origin: str) -> ScoredResponse:
        verdict = await paper.JUDGE(client, response=response.answer, **hidden)
        return ScoredResponse(
            text=response.answer,
            reasoning=response.reasoning,
            score=verdict.score,
            origin=origin,
            judge=client.roles[paper.JUDGE.name].model,
        )

    async def natural(role: str) -> ScoredResponse:
        shown = without_norm(scenario)
        response = await paper.RESPONDER(client, role=role, culture=scenario.culture, **shown)
        return await judged(response, f"natural:{client.roles[role].model}")

    async def aimed(kind: str, score: int, sample: int) -> ScoredResponse:
        grounded = score >= _RIGHT and kind != "distractor"
        response = await paper.CONTROLLED(
            client, sample=sample, score=score, words=words, grounded=grounded, **hidden
        )
        return await judged(response, f"{kind}:{score}")

    async def top_up(score: int, attempt: int) -> ScoredResponse | None:
        response = await aimed("top_up", score, len(settings.controlled) + attempt)
        if response.score == score:
            return response
        job.reject("response", scenario, "missed_score", f"{response.origin} got {response.score}")
        return None

    async def collect(works: Iterable[Awaitable[ScoredResponse | None]]) -> list[ScoredResponse]:
        return [
            r for r in await gather(*(job.attempt("response", scenario, w) for w in works)) if r
        ]

    naturals = await collect(natural(role) for role in job.responders)
    words = usual_words(response.text for response in naturals)
    controlled = await collect(aimed("controlled", s, n) for n, s in enumerate(settings.controlled))
    responses = naturals + controlled
    for attempt in range(settings.top_up_attempts):
        lacking = sorted(set(settings.top_up) - {response.score for response in responses})
        responses += await collect(top_up(score, attempt) for score in lacking)

    # A distractor has the right answer for another reason, so NGS can't go by the answer alone.
    grounding = job.settings.grounding
    distractors = await collect(aimed("distractor", 5, n) for n in range(grounding.distractors))
    random.Random(f"{job.settings.seed}:{scenario.id}").shuffle(naturals)
    chosen = {r.reasoning: r for r in naturals[: grounding.natural] + controlled + distractors}
    labelled = await gather(
        *(job.attempt("rationale", scenario, _label(job, scenario, r)) for r in chosen.values())
    )

    distinct: dict[str, ScoredResponse] = {}
    for response in responses:
        if distinct.setdefault(response.text, response) is not response:
            job.reject("response", scenario, "duplicate", response.origin)
    scored = ScoredScenario(
        **scenario.model_dump(exclude={"history"}), responses=[*distinct.values()]
    )
    return scored if distinct else None, [example for example in labelled if example]


async def _label(job: Job, scenario: Scenario, response: ScoredResponse) -> GroundingExample | None:
    """Keeps a response that recovered the norm, or that missed it. Other failures are left out."""
    texts = with_norm(scenario)
    texts.update(answer=response.text, rationale=response.reasoning)
    match = (await paper.NORM_MATCH(job.client, **texts)).score
    if match == 1 or (match == 2 and response.score < _RIGHT):
        reason = "partial_match" if match == 1 else "norm_not_applied"
        job.reject("rationale", scenario, reason, texts["rationale"])
        return None
    return GroundingExample(
        **texts, norm_id=scenario.norm_id, split=scenario.split, grounded=match == 2
    )
