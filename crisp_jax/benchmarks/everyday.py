"""Reward models and policies against people's own answers to BLEnD's held-out questions.

No judge is involved. An answer counts if someone of that culture gave it, and intervals resample
questions. These are not BLEnD's own scores, which ask each question in the country's name.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel, Field

from crisp_jax.data import blend
from crisp_jax.evals.comparison import Item, compare, mean_column
from crisp_jax.evals.errors import NothingToTest, Unavailable
from crisp_jax.evals.evaluation import Evaluation
from crisp_jax.evals.held_out import unseen
from crisp_jax.evals.results import Chart, Result, Series
from crisp_jax.evals.trained_on import POLICIES, SCORERS, EvalQuestion
from crisp_jax.statistics.measures import best_of_n, wins
from data_gen.records import content_id

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import LanguageModel
    from crisp_jax.evals.models.local import RewardModel
    from crisp_jax.evals.session import Session

Asked = tuple[str, str]  # A question and a culture.
_SMOOTHING = 5  # Votes that are added to each word's count.


class Options(BaseModel):
    """`eval.everyday`."""

    split: Literal["test", "validation"] = "test"  # Choose settings on validation.
    samples: int = Field(default=8, ge=1, le=256)  # A policy's answers to each question.


@dataclasses.dataclass(frozen=True)
class Inputs:
    survey: blend.Survey
    asked: list[Asked]
    reward_models: list["RewardModel"]
    policies: list["LanguageModel"]
    word_counts: "WordCounts"


class WordCounts:
    """Scores an answer by how much more its culture uses those words than all cultures do."""

    def __init__(self, survey: blend.Survey) -> None:
        self._counts = collections.defaultdict[str, collections.Counter](collections.Counter)
        for question in survey.questions("train"):
            for culture, answers in survey.answers[question].items():
                for names, votes in answers:
                    for word in re.findall(r"\w+", " ".join(names)):
                        self._counts[culture][word] += votes
        self._overall = sum(self._counts.values(), collections.Counter())
        total = self._overall.total()
        self._shares = {culture: own.total() / total for culture, own in self._counts.items()}

    def __call__(self, culture: str, answer: str) -> float:
        own, share = self._counts[culture], self._shares.get(culture, 1)
        lifts = [
            math.log((own[word] / share + _SMOOTHING) / (self._overall[word] + _SMOOTHING))
            for word in re.findall(r"\w+", answer)
        ]
        return round(sum(lifts) / len(lifts), 9)


def prepare(session: "Session") -> Inputs:
    data = session.run.shared.data
    if not data.path.startswith(blend.PREFIX):
        raise Unavailable(f"It needs BLEnD. Set --config.data.path={blend.PREFIX}FOLDER.")
    survey, split = blend.Survey.read(data), session.options("everyday").split
    if not (questions := session.limited(survey.questions(split))):
        raise Unavailable(f"No question is in the {split} split. Raise data.{split}_share.")
    reward_models, policies = _if_any(session.reward_models), _if_any(session.models)
    if not (reward_models or policies):
        raise NothingToTest("No model is trained here. Train one, or set eval.models.")
    asked = [(question, culture) for question in questions for culture in survey.answers[question]]
    asked = unseen(session, asked, lambda own: EvalQuestion(own[1], own[0], []), POLICIES + SCORERS)
    return Inputs(survey, asked, reward_models, policies, WordCounts(survey))


def _if_any(find: Callable[[], list]) -> list:
    try:
        return find()
    except NothingToTest:
        return []


def run(session: "Session", inputs: Inputs) -> Result:
    split, survey = session.options("everyday").split, inputs.survey
    result = Result(
        title="People's answers",
        summary=f"Models against people's answers to BLEnD's {split} questions.",
        cluster="question",
    )
    if inputs.policies:
        _add_answers(session, result, inputs)
    if inputs.reward_models:
        result.notes.append(
            "Each mirrored pair is ordered the other way in another culture, so a model that "
            "ignores the culture gets half. An ordinary pair is two answers from one culture."
        )
        wanted = set(inputs.asked)
        for key, pairs in (
            ("mirrored", survey.mirrored_pairs(split)),
            ("ordinary", survey.ordinary_pairs(split)),
        ):
            _add_pairs(session, result, inputs, key, [pair for pair in pairs if pair[:2] in wanted])
    return result


def _add_pairs(
    session: "Session", result: Result, inputs: Inputs, key: str, pairs: Sequence[blend.Pair]
) -> None:
    """Adds `MODEL.mirrored` or `MODEL.ordinary`, each with its difference from `word_counts`."""
    if not pairs:
        return
    texts: dict[Asked, dict[str, None]] = collections.defaultdict(dict)
    for question, culture, *sides in pairs:
        texts[question, culture] |= dict.fromkeys(sides)
    each = [(*asked, text) for asked, own in texts.items() for text in own]
    counts = inputs.word_counts
    scores = {"word_counts": np.array([counts(culture, text) for _, culture, text in each])}
    for model in inputs.reward_models:
        groups = [(model.with_culture(*asked), list(own)) for asked, own in texts.items()]
        scores[model.label] = np.concatenate(model.score(groups))
    place = {entry: i for i, entry in enumerate(each)}
    chosen, rejected = np.array([[place[*pair[:2], side] for side in pair[2:]] for pair in pairs]).T
    compare(
        session,
        result,
        key,
        f"Accuracy on {key} pairs",
        [Item(content_id(*pair), pair.question, pair.culture) for pair in pairs],
        {name: wins(own[chosen], own[rejected]) for name, own in scores.items()},
        models=inputs.reward_models,
        unit="Pairs",
        headline=key == "mirrored",
    )


def _add_answers(session: "Session", result: Result, inputs: Inputs) -> None:
    """Adds `MODEL.given`, `.elsewhere` and `.own_lead`, and `MODEL.by_SCORER.at_N`."""
    survey, asked, n = inputs.survey, inputs.asked, session.options("everyday").samples
    items = [Item(content_id(*own), *own) for own in asked]
    clusters, given, elsewhere, series = [item.cluster for item in items], {}, {}, []
    for model in inputs.policies:
        outputs = model.answer([model.with_culture(*own) for own in asked], n=n)
        texts = [[one.answer if one and one.valid else "" for one in own] for own in outputs]
        at_home, abroad = np.stack(
            [_hits(survey, *own, said) for own, said in zip(asked, texts, strict=True)], 1
        )
        given[model.label], elsewhere[model.label] = at_home.mean(1), abroad.mean(1)
        for scorer in inputs.reward_models if n > 1 else ():
            ranks, name = _scores(scorer, asked, texts), f"{model.label}.by_{scorer.label}"
            curves = np.array(
                [list(map(best_of_n, ranks, hits)) for hits in (at_home, at_home - abroad)]
            )
            label, points = f"{model.label}, picked by {scorer.label}", []
            for count, (hit, lead) in enumerate(np.moveaxis(curves, 2, 0), 1):
                key, about = f"{name}.at_{count}", f"Best of {count}, {label}"
                points.append(result.add(key, about, session.mean(hit, clusters)))
                result.add(f"{key}.own_lead", f"{about}, own lead", session.mean(lead, clusters))
            gain = session.mean(curves[0, :, -1] - curves[0, :, 0], clusters)
            result.add(f"{name}.gain", f"Best of {n} less best of 1, {label}", gain)
            series.append(Series(label=label, x=list(range(1, n + 1)), y=points))
    label, title = "Answers that people gave", "Given in another culture"
    columns = {title: mean_column(session, result, "elsewhere", title, clusters, elsewhere)}
    compare(session, result, "given", label, items, given, models=inputs.policies, columns=columns)
    leads = {name: own - elsewhere[name] for name, own in given.items()}
    compare(session, result, "own_lead", "Own culture's lead", items, leads, headline=False)
    result.notes.append(
        "A model that only learns the format gains as much in other cultures as in its own. The "
        "own culture's lead is what it has learned of the culture."
    )
    if series:
        chart = Chart(kind="lines", title="Best of N", series=series, x_label="N", y_label=label)
        result.blocks.append(chart)


def _hits(survey: blend.Survey, question: str, culture: str, texts: Sequence[str]) -> np.ndarray:
    """Returns whether each answer was given in this culture, and in what share of the others."""
    others = [other for other in survey.answers[question] if other != culture]
    at_home, *abroad = (
        [survey.was_given(question, own, text) for text in texts] for own in (culture, *others)
    )
    return np.array([at_home, np.mean(abroad or [[False] * len(texts)], 0)])


def _scores(
    scorer: "RewardModel", asked: Sequence[Asked], texts: Sequence[Sequence[str]]
) -> list[list[float]]:
    """Scores each distinct answer once. An invalid one is picked last."""
    distinct = [list(filter(None, dict.fromkeys(own))) for own in texts]
    prompts = [scorer.with_culture(*own) for own in asked]
    found = scorer.score(list(zip(prompts, distinct, strict=True)))
    by_text = (dict(zip(*pair, strict=True)) for pair in zip(distinct, found, strict=True))
    return [
        [own.get(text, -np.inf) for text in said] for own, said in zip(by_text, texts, strict=True)
    ]


EVALUATION = Evaluation(
    "everyday", "models against people's answers to BLEnD's questions", prepare, run, Options
)
