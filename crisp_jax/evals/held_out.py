"""Finds the questions to test on, and checks them against the training data."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from crisp_jax.data.examples import Example, held_out, in_split
from crisp_jax.evals.comparison import Item
from crisp_jax.evals.errors import Unavailable
from data_gen import records
from data_gen.common.cultures import culture_key
from data_gen.common.errors import InputError
from data_gen.common.similarity import only_adds_words, similar_pairs
from data_gen.records.schemas import FILE_NAMES

if TYPE_CHECKING:
    from crisp_jax.evals.session import Session

S = TypeVar("S", bound=records.Scenario)
_NEAR_DUPLICATE = 0.8  # The share of key words that two wordings of one norm have in common.


class HeldOut(NamedTuple, Generic[S]):
    """Scenario records of any kind, and reasons to doubt that they are unseen."""

    rows: list[S]
    warnings: list[str]

    @property
    def items(self) -> list[Item]:
        return [Item(row.id, row.norm_id, row.culture) for row in self.rows]


def held_out_records(session: "Session", kind: type[S], path: str = "") -> HeldOut[S]:
    """The test split of the run's data; or of `path`, and all of that if it has no such split."""
    rows, warnings = session.once((kind, path), lambda: _find(session, kind, path))
    rows = session.limited(list({row.id: row for row in rows}.values()))
    return HeldOut(rows, warnings + overlap_warnings(session, [(r.culture, r.norm) for r in rows]))


def _find(session: "Session", kind: type[S], path: str) -> tuple[list[S], list[str]]:
    if path:
        rows = records.read_records(path, kind)
        return [row for row in rows if row.split == "test"] or rows, []
    dataset = session.run.dataset
    if not dataset.has(kind):
        raise Unavailable(f"The data has no {FILE_NAMES[kind]}.jsonl.")
    rows = dataset.read(kind)
    by_pairs = kind is records.ScoredScenario and "rm" in session.weights
    examples = _comparisons(session) if by_pairs else _prompts(session)
    # The trainers draw any split that the rows lack, and theirs is the one that counts.
    by_prompt = {str(example.prompt): example.split for example in examples}
    by_norm = {example.cluster: example.split for example in examples}
    splits = [by_prompt.get(r.prompt) or r.split or by_norm.get(r.norm_id, "test") for r in rows]
    split = "test" if "test" in splits else "validation"
    rows = [row for row, own in zip(rows, splits, strict=True) if own == split]
    if not rows:
        raise Unavailable(f"The data's {FILE_NAMES[kind]} are all in its train split.")
    return rows, _split_warnings(split)


def _comparisons(session: "Session") -> list[Example]:
    """The reward model's examples, in every split."""
    try:
        return session.once("comparisons", session.run.dataset.comparisons)
    except InputError as error:
        raise Unavailable(str(error)) from error


def _prompts(session: "Session") -> list[Example]:
    """The policy's examples, in every split."""
    dataset = session.run.dataset
    if dataset.has(records.Scenario) or dataset.has(records.PreferencePair):
        return session.once("prompts", dataset.prompts)
    return []


def held_out_comparisons(session: "Session") -> tuple[list[Example], list[str]]:
    """Held-out questions with their pairs, from scored scenarios or preference pairs."""
    examples = session.limited(held_out(_comparisons(session)))
    if not examples:
        raise Unavailable("The data has no held-out scored responses or preference pairs.")
    norms = [(example.culture, example.norm) for example in examples if example.norm]
    return examples, _split_warnings(examples[0].split) + overlap_warnings(session, norms)


def example_items(examples: Sequence[Example]) -> list[Item]:
    return [
        Item(records.content_id(str(e.prompt), *e.responses), e.cluster, e.culture)
        for e in examples
    ]


def cluster_name(examples: Sequence[Example]) -> str:
    """What these examples are clustered by. Preference pairs have no norm."""
    return "norm" if examples[0].norm else "prompt"


def training_examples(session: "Session") -> list[Example]:
    """The train split's questions, with their cultures and norms where the data has those."""
    return in_split(_prompts(session), "train")


def _split_warnings(split: str | None) -> list[str]:
    message = "The data has no test split, so this is measured on the validation split."
    return [] if split == "test" else [message]


def overlap_warnings(session: "Session", norms: Iterable[tuple[str, str]]) -> list[str]:
    """A warning if this workdir trained on any of these (culture, norm), even reworded."""
    if not session.weights:
        return []
    tested = list(dict.fromkeys(norms))
    trained = dict.fromkeys((e.culture, e.norm) for e in training_examples(session) if e.norm)
    seen = seen_norms(tested, list(trained))
    if not seen:
        return []
    return [
        f"{len(seen)} of {len(tested)} test norms are also in the training data, so this says "
        f"little about unseen norms. One is: “{seen[0][:200]}”"
    ]


def seen_norms(tested: Sequence[tuple[str, str]], trained: Sequence[tuple[str, str]]) -> list[str]:
    """The tested norms that repeat a trained one of the same culture."""
    cultures = [culture_key(culture) for culture, _ in [*tested, *trained]]
    texts = [norm for _, norm in [*tested, *trained]]
    repeated = {
        earlier
        for earlier, later in similar_pairs(texts, _NEAR_DUPLICATE)
        if earlier < len(tested) <= later
        and cultures[earlier] == cultures[later]
        and only_adds_words(texts[earlier], texts[later])
    }
    return [texts[i] for i in sorted(repeated)]
