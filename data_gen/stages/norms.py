"""Norms: extracted from quiz questions where need be, then deduplicated."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from data_gen.agents import Agent
from data_gen.common import similarity
from data_gen.common.cultures import culture_name
from data_gen.records import Norm, content_id
from data_gen.stages.job import Job
from data_gen.stages.sources import Quiz


async def make_norms(job: Job, items: Sequence[Norm | Quiz], extractor: Agent[Any]) -> list[Norm]:
    """The distinct norms in the sources. Stated norms come first, so their wording is kept."""
    quizzes = [item for item in items if isinstance(item, Quiz)]
    label = "norms" if quizzes else ""
    extracted = await job.client.map(
        lambda quiz: _extract(job, quiz, extractor), quizzes, label=label
    )
    norms = [item for item in [*items, *extracted] if isinstance(item, Norm)]
    kept, duplicates = deduplicate(norms, job.settings.data.duplicate_similarity)
    for norm in duplicates:
        job.reject("norm", norm, "duplicate", norm.text)
    return kept


async def _extract(job: Job, quiz: Quiz, extractor: Agent[Any]) -> Norm | None:
    question = Norm(culture=quiz.culture, text=quiz.question)
    values = quiz.model_dump(exclude={"source"})
    found = await job.attempt("norm", question, extractor(job.client, **values))
    if found and found.is_norm and found.norm.strip():
        said = found.model_dump()  # The paper's extractor also names a culture and a type.
        culture = culture_name(said.get("culture", "")) or quiz.culture
        kind = said.get("norm_type")
        return Norm(culture=culture, text=found.norm, sources=[quiz.source], norm_type=kind)
    if found:
        job.reject("norm", question, "not_a_norm", quiz.question)
    return None


def deduplicate(norms: Sequence[Norm], threshold: float) -> tuple[list[Norm], list[Norm]]:
    """The first of each set of duplicates within a culture, with all its sources; and the rest."""
    by_culture = defaultdict(list)
    first_with_words: dict[tuple[str, ...], int] = {}
    original: dict[int, int] = {}
    for index, norm in enumerate(norms):
        key = (norm.culture, *similarity.words(norm.text))
        if key in first_with_words:
            original[index] = first_with_words[key]
        else:
            first_with_words[key] = index
            by_culture[norm.culture].append(index)
    for indices in by_culture.values():
        texts = [norms[index].text for index in indices]
        for a, b in similarity.similar_pairs(texts, threshold):
            if indices[a] not in original and similarity.only_adds_words(texts[a], texts[b]):
                original.setdefault(indices[b], indices[a])

    kept: dict[int, Norm] = {}
    ids = set()
    for index, norm in enumerate(norms):
        if index in original:
            first = kept[original.get(original[index], original[index])]
            first.sources = list(dict.fromkeys(first.sources + norm.sources))
        else:  # Two files may both number their rows from 1.
            unique_id = content_id(norm.culture, norm.text) if norm.id in ids else norm.id
            kept[index] = norm.model_copy(update={"id": unique_id})
            ids.add(unique_id)
    return list(kept.values()), [norms[index] for index in sorted(original)]
