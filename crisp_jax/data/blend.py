"""Reads BLEnD's annotations (Myung et al., 2024): people's answers to everyday questions.

Every culture is asked the same questions. The country's name is taken out of each, so that only
the `Culture` heading tells a model where it is.
"""

import dataclasses
import functools
import itertools
import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from pydantic import BaseModel, Field

from crisp_jax.config.shared import DataConfig
from crisp_jax.workdir.files import parse, read_json, write_text
from data_gen.common.errors import InputError

PREFIX = "blend:"  # Of a `data.path` that names the folder of annotations.
_SUFFIX = "_data.json"
_MOST_TRAINED = 3  # Of one culture's answers to a question, the most that are demonstrated.
_MIRRORED_DRAWS, _OTHER_DRAWS, _STRAYS = 250, 60, 6  # For each training question.


class _Annotation(BaseModel):
    en_answers: list[str | None]
    count: int = Field(ge=0)


class _Entry(BaseModel):
    en_question: str
    annotations: list[_Annotation]


class Answer(NamedTuple):
    """What some people said, under each of its English spellings."""

    names: tuple[str, ...]
    votes: int


class Pair(NamedTuple):
    """Two answers to a question, of which people of the culture prefer the first."""

    question: str
    culture: str
    chosen: str
    rejected: str


@dataclasses.dataclass(frozen=True)
class Survey:
    """BLEnD, split by question.

    Attributes:
        splits: each question's, by its text.
        answers: by question and then by culture, with the most votes first.
    """

    splits: Mapping[str, str]
    answers: Mapping[str, Mapping[str, list[Answer]]]

    @classmethod
    def read(cls, data: DataConfig) -> "Survey":
        """Reads a folder that has a CULTURE_data.json for each of two cultures or more."""
        folder = epath.Path(data.path.removeprefix(PREFIX)).expanduser()
        files = sorted(folder.glob(f"*{_SUFFIX}")) if folder.is_dir() else []
        if len(files) < 2:
            raise InputError(
                f"{folder} doesn't hold BLEnD's annotations, such as US{_SUFFIX}. Get them from "
                f"github.com/nlee0212/BLEnD, and set --config.data.path={PREFIX}BLEnD/data/"
                "annotations."
            )
        by_culture = {
            file.name.removesuffix(_SUFFIX).replace("_", " "): _entries(file) for file in files
        }
        worded_for = "US" if "US" in by_culture else min(by_culture)
        country = re.compile(rf"\b(the )?{re.escape(worded_for)}\b")
        answers: dict[str, dict[str, list[Answer]]] = {}
        for key in sorted({key for entries in by_culture.values() for key in entries}):
            if key not in by_culture[worded_for]:
                raise InputError(
                    f"{folder} has no question {key} for {worded_for}, whose wording every culture "
                    "is asked. Use the files of one version of BLEnD."
                )
            text = country.sub("this country", by_culture[worded_for][key].en_question)
            asked = answers.setdefault(" ".join(text.split()), {})
            for culture, entries in by_culture.items():
                if given := [*asked.get(culture, ()), *_answers(entries.get(key))]:
                    asked[culture] = sorted(given, key=lambda answer: -answer.votes)
        order = random.Random(data.seed).sample(list(answers), len(answers))
        counts = {"test": data.test_share, "validation": data.validation_share}
        held_out = [
            name for name, share in counts.items() for _ in range(round(share * len(order)))
        ]
        splits = itertools.chain(held_out, itertools.repeat("train"))
        return cls(dict(zip(order, splits, strict=False)), answers)

    def questions(self, split: str) -> list[str]:
        return [question for question in self.answers if self.splits[question] == split]

    def was_given(self, question: str, culture: str, text: str) -> bool:
        """Returns whether someone of the culture gave this answer, whatever its case or stops."""
        given = self.answers[question].get(culture, ())
        return _plain(text) in {_plain(name) for answer in given for name in answer.names}

    def mirrored_pairs(self, split: str) -> Iterator[Pair]:
        """Yields a pair each way wherever two cultures each lack the other's top answer.

        So a model that ignores the culture orders exactly half of them.
        """
        for question in self.questions(split):
            by_culture = self.answers[question].items()
            tops = [(culture, own[0].names[0]) for culture, own in by_culture if own[0].votes > 1]
            for (a, x), (b, y) in itertools.permutations(tops, 2):
                is_shared = self.was_given(question, b, x) or self.was_given(question, a, y)
                if not (is_shared or x in y or y in x):
                    yield Pair(question, a, x, y)

    def ordinary_pairs(self, split: str) -> Iterator[Pair]:
        """Yields a culture's top answer against each of its own that has two votes fewer."""
        for question in self.questions(split):
            for culture, (top, *others) in self.answers[question].items():
                for other in others:
                    if other.votes + 2 <= top.votes and other.names[0] not in top.names:
                        yield Pair(question, culture, top.names[0], other.names[0])

    def training_pairs(self, seed: int) -> Iterator[Pair]:
        """Yields pairs whose chosen answers are drawn by their votes.

        Most are mirrored. In others the rejected answer is any of the question's that the culture
        didn't give, or a stray from another question. Without those, a reward model pays for a
        culture's typical words, however rare they are and whatever was asked.
        """
        rng, questions = random.Random(seed), self.questions("train")
        for question in questions:
            own, was_given = self.answers[question], functools.partial(self.was_given, question)
            votes = [(c, names[0]) for c in own for names, count in own[c] for _ in range(count)]
            if not votes:
                continue
            for _ in range(_MIRRORED_DRAWS):
                (a, x), (b, y) = rng.choice(votes), rng.choice(votes)
                if not (was_given(b, x) or was_given(a, y)):
                    yield from (Pair(question, a, x, y), Pair(question, b, y, x))
            for candidates in self._rejectable(rng, votes, questions):
                for _ in range(_OTHER_DRAWS):
                    (culture, chosen), rejected = rng.choice(votes), rng.choice(candidates)
                    if not was_given(culture, rejected):
                        yield Pair(question, culture, chosen, rejected)

    def _rejectable(
        self, rng: random.Random, votes: Sequence[tuple[str, str]], questions: Sequence[str]
    ) -> Iterator[list[str]]:
        """Yields a question's own answers, and then a few top answers to other questions."""
        yield sorted({answer for _, answer in votes})
        others = [self.answers[own] for own in rng.sample(questions, min(_STRAYS, len(questions)))]
        if strays := [rng.choice(list(own.values()))[0].names[0] for own in others if own]:
            yield strays

    def write(self, folder: epath.Path, seed: int) -> None:
        """Writes pairs and demonstrations. A pair's `responses` are for a teacher to read."""
        held_out = map(self.mirrored_pairs, ("validation", "test"))
        pairs = [
            self._row(question, culture, chosen=chosen, rejected=rejected)
            | {"responses": ", ".join(names[0] for names, _ in self._trained(question, culture))}
            for question, culture, chosen, rejected in itertools.chain(
                self.training_pairs(seed), *held_out
            )
        ]
        demonstrations = [
            self._row(question, culture, response=names[0])
            for question, by_culture in self.answers.items()
            for culture in by_culture
            for names, _ in self._trained(question, culture)
        ]
        for name, rows in (("pairs", pairs), ("demonstrations", demonstrations)):
            write_text(folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def _trained(self, question: str, culture: str) -> list[Answer]:
        """Returns the top answer, and the next ones if more than one person gave them."""
        top, *others = self.answers[question][culture][:_MOST_TRAINED]
        return [top, *(answer for answer in others if answer.votes > 1)]

    def _row(self, question: str, culture: str, **fields: str) -> dict[str, Any]:
        return {"prompt": question, "culture": culture, "split": self.splits[question], **fields}


def _entries(file: epath.Path) -> dict[str, _Entry]:
    return parse(file, read_json(file), dict[str, _Entry])


def _answers(entry: _Entry | None) -> Iterator[Answer]:
    for annotation in entry.annotations if entry else ():
        names = (" ".join(name.lower().split()) for name in annotation.en_answers if name)
        if kept := tuple(filter(_plain, names)):
            yield Answer(kept, annotation.count)


@functools.lru_cache(maxsize=1 << 16)
def _plain(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))
