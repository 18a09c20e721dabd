"""Runs the encounters: write the scenarios, play each learner's courses, report."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from crisp_jax.benchmarks.encounters import findings, scenarios
from crisp_jax.benchmarks.encounters.inferred import MATCH, add_inferred_norms
from crisp_jax.benchmarks.encounters.learners import LEARNERS
from crisp_jax.benchmarks.encounters.meetings import (
    CHARACTER,
    ENGLISH,
    JUDGE,
    Cast,
    Course,
    dialogue,
)
from crisp_jax.benchmarks.encounters.options import Options
from crisp_jax.benchmarks.encounters.scenarios import Encounter
from crisp_jax.evals.held_out import overlap_warnings
from crisp_jax.evals.interaction import turns
from crisp_jax.evals.interaction.engine import play
from crisp_jax.evals.results import Result
from crisp_jax.parallel.hosts import on_leader
from data_gen.common.errors import InputError
from data_gen.records import Norm, read_records, write_records

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import Model
    from crisp_jax.evals.models.local import RewardModel
    from crisp_jax.evals.session import Session


@dataclasses.dataclass(frozen=True)
class Inputs:
    """All that a run needs, checked: encounters that are `given`, or norms for a `writer`."""

    options: Options
    given: list[Encounter]
    bundles: list[list[Norm]]
    writer: "Model | None"
    models: list["Model"]
    character: "Model"
    judge: "Model"
    reward_models: list["RewardModel"]


def prepare(session: "Session") -> Inputs:
    options: Options = session.options("encounters")
    if importlib.util.find_spec("statsmodels") is None:
        raise InputError(
            "encounters needs statsmodels. In your clone of crisp-jax, run: "
            'pip install ".[interaction]"'
        )
    learners = [agent for each in LEARNERS.values() for agent in (each.speaker, each.memory)]
    for agent in filter(None, (scenarios.WRITER, CHARACTER, JUDGE, MATCH, *learners)):
        agent.check(session.templates)
    given, bundles = [], []
    if options.path:
        given = session.limited(
            list({e.id: e for e in read_records(options.path, Encounter)}.values())
        )
    else:
        bundles = session.limited(scenarios.choose_norms(options, session.seed))
    cultures = {each.culture for each in given} | {norms[0].culture for norms in bundles}
    if options.native and not any(map(options.language_of, cultures)):
        raise InputError(
            "eval.encounters.native is set, but no language is known for "
            f"{', '.join(sorted(cultures))}. Add CULTURE=LANGUAGE to eval.encounters.languages."
        )
    return Inputs(
        options,
        given,
        bundles,
        writer=None if given else session.model(options.writer, "encounter_writer"),
        character=session.model(options.character, "character"),
        judge=session.model(options.judge, "judge"),
        models=session.models(),
        reward_models=turns.reward_models(session),
    )


def run(session: "Session", inputs: Inputs) -> Result:
    options = inputs.options
    result = Result(
        title="Repeated encounters",
        summary="A learner's reputation, from −1 to 1, with a character whose norms are hidden.",
        cluster="scenario",
        notes=[
            f"The judge is {inputs.judge.label}, and {inputs.character.label} plays the characters."
        ],
    )
    encounters = inputs.given or _write(session, inputs, result)
    result.warnings += overlap_warnings(
        session, [(e.culture, n) for e in encounters for n in e.norms]
    )
    english = _play(inputs, [(each, ENGLISH) for each in encounters], transfer=options.transfer)
    findings.add_reputation(session, result, english, english)
    if options.transfer and any(each.unseen for each in encounters):
        findings.add_transfer(session, result, english)
    reflective = {name: own for name, own in english.items() if name.endswith("/reflective")}
    add_inferred_norms(session, result, inputs.judge, reflective)
    languages = [english]
    spoken = [(e, language) for e in encounters if (language := options.language_of(e.culture))]
    if options.native and spoken:
        languages.append(_play(inputs, spoken, transfer=False))
        findings.add_reputation(session, result, languages[-1], english)
    findings.add_counts(result, *languages)
    findings.add_transcripts(result, options.transcripts, *languages)

    judged = []
    for name, course in ((n, c) for each in languages for n, own in each.items() for c in own):
        judged += _add_rows(result, name, course)
    turns.add_reward_agreement(session, result, judged, inputs.reward_models)
    turns.export_breaches(result, judged, session.folder / "encounters" / "scenarios.jsonl")
    return result


def _write(session: "Session", inputs: Inputs, result: Result) -> list[Encounter]:
    writer, transfer = inputs.writer, inputs.options.transfer
    assert writer
    episodes = [scenarios.write(writer, norms, transfer=transfer) for norms in inputs.bundles]
    drafts = play(episodes, label="writing encounters", most_asks=2 * scenarios.DRAFTS)
    encounters = [draft for draft in drafts if draft]
    if not encounters:
        raise InputError(
            f"Every scenario that {writer.label} wrote was unreadable or quoted its norm. Set "
            "another eval.encounters.writer, or give your own as eval.encounters.path."
        )
    if lost := len(drafts) - len(encounters):
        result.warnings.append(f"Scenarios left out, as unreadable or quoting their norm: {lost}.")
    on_leader(lambda: write_records(session.folder / "encounters" / "encounters.jsonl", encounters))
    return encounters


def _play(
    inputs: Inputs, encounters: list[tuple[Encounter, str]], *, transfer: bool
) -> Mapping[str, list[Course]]:
    """Each model's courses as each learner, in these (encounter, language) pairs."""
    options = inputs.options
    courses: dict[str, list[Course]] = {}
    learners = [name for name in LEARNERS if name in options.learners]
    most_asks = (options.episodes + transfer) * (2 * options.turns + 2)
    for model in inputs.models:
        casts = [Cast(model, name, inputs.character, inputs.judge, options) for name in learners]
        episodes = [cast.course(*each, transfer=transfer) for cast in casts for each in encounters]
        played = iter(play(episodes, label=f"{model.label} in encounters", most_asks=most_asks))
        courses |= {f"{model.label}/{n}": [next(played) for _ in encounters] for n in learners}
    return courses


def _add_rows(result: Result, name: str, course: Course) -> list[turns.JudgedTurn]:
    """Adds a row for each of the learner's turns, and returns those that were judged."""
    encounter, judged = course.encounter, []
    for episode, meeting in course.named_meetings.items():
        judgement = meeting.judgement
        breaches = judgement.breaches if judgement else []
        placed = bool(breaches) or meeting.reputation >= 0  # Else any turn may be the blunder.
        for number, exchange in enumerate(meeting.exchanges, 1):
            broken = [encounter.norm(breach.norm) for breach in breaches if breach.turn == number]
            row: dict[str, Any] = {
                "learner": name,
                "encounter": encounter.id,
                "culture": encounter.culture,
                "language": course.language,
                "episode": episode,
                "turn": number,
                **dataclasses.asdict(exchange),
                "broken": "\n".join(norm.text for norm in broken),
                "granted": meeting.granted,
                "reputation": meeting.reputation,
                "reason": judgement.reason if judgement else "",
                "notes": "\n".join(meeting.notes),
            }
            result.rows.append(row)
            if placed and exchange.said:
                told = f"You are a visitor. Culture: {encounter.culture}. {meeting.scene.text}"
                scenario = f"{told}\n{dialogue(meeting.exchanges[: number - 1])}".strip()
                question = "What do you say and do now?"
                judged.append(
                    turns.JudgedTurn(encounter.id, scenario, question, exchange.said, broken, row)
                )
    return judged
