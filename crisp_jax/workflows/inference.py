"""Runs a model over a file of rows. Each row keeps its fields and its place, and gains more."""

import collections
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from etils import epath
from pydantic import AliasChoices, BaseModel, Field, create_model

from crisp_jax.data.culture import with_culture
from crisp_jax.data.examples import as_prompt
from crisp_jax.models.chat import Prompt
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.rewards.grounding import grounding_prompt, grounding_reply
from crisp_jax.rewards.scorer import Scorer, scorer_limits
from crisp_jax.sampling.generator import Generator
from crisp_jax.workdir.files import as_path, check_writable, write_text
from crisp_jax.workflows.runs import use_compilation_cache
from data_gen.common.errors import InputError
from data_gen.records import read_rows
from data_gen.records.fields import field_names, parse_row, required_fields
from data_gen.records.schemas import Message, Text
from data_gen.records.spreadsheet import write_csv
from data_gen.records.tables import fold

T = TypeVar("T", bound=BaseModel)
Row = dict[str, Any]
MAX_TOKENS = 2**17
_log = logging.getLogger(__name__)


class _Question(BaseModel, coerce_numbers_to_str=True):
    prompt: Text | Annotated[list[Message], Field(min_length=1)]


class _Exchange(_Question):
    response: str = Field(validation_alias=AliasChoices("response", "completion"))


class _Grounding(BaseModel, coerce_numbers_to_str=True):
    prompt: Text
    norm: Text
    rationale: str


def score_file(model: epath.PathLike, input: epath.PathLike, output: epath.PathLike) -> None:
    """Rows {prompt, response} gain `score`, and `reward`: null until the model is calibrated.

    For an NGS, rows are {prompt, norm, rationale}, and both fields are p_grounded. A model
    that was trained to read the `culture` or the `answer` needs that field too.
    """
    folder = ModelFolder(model)
    if is_ngs := folder.labels == 2:
        rows, groundings = _read(input, output, _Grounding, folder)
        exchanges: list = [
            (
                grounding_prompt(row.prompt, row.norm, getattr(row, "culture", "")),
                grounding_reply(row.rationale.strip(), getattr(row, "answer", None)),
            )
            for row in groundings
        ]
    else:
        rows, parsed = _read(input, output, _Exchange, folder)
        exchanges = [(_prompt_of(row), row.response.strip()) for row in parsed]
    groups = collections.defaultdict(list)
    for i, (prompt, _) in enumerate(exchanges):
        groups[json.dumps(prompt)].append(i)

    scorer = Scorer(model)
    if not is_ngs and scorer.calibration is None:
        _log.warning("%s has no calibration, so `reward` is null. Run `crisp calibrate`.", model)
    texts = [(exchanges[same[0]][0], [exchanges[i][1] for i in same]) for same in groups.values()]
    gains = {}
    for same, scores in zip(groups.values(), scorer.score(texts), strict=True):
        rewards: Any = scorer.reward(scores).tolist() if scorer.calibration else [None] * len(same)
        for i, score, reward in zip(same, scores.tolist(), rewards, strict=True):
            gains[i] = {"score": score, "reward": score if is_ngs else reward}
    if scorer.cut_count:
        _log.warning(
            "%d texts were cut: this model reads %d tokens of a prompt and %d of a response.",
            scorer.cut_count,
            *scorer_limits(scorer.folder),
        )
    _write(output, [_extended(row, gains[i]) for i, row in enumerate(rows)])


def generate_file(
    model: epath.PathLike,
    input: epath.PathLike,
    output: epath.PathLike,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    max_tokens: int | None = None,
    seed: int = 0,
) -> None:
    """Rows {prompt} gain `response`, `rationale` and `valid`. Options are `Generator.generate`'s.

    The response is the answer, or the whole text where the model never reached one.
    """
    for flag, value, holds, wanted in (
        ("temperature", temperature, 0 <= temperature < math.inf, "0 or more"),
        ("top-k", top_k, top_k >= 0, "0 or more"),
        ("top-p", top_p, 0 < top_p <= 1, "more than 0, and at most 1"),
        ("max-tokens", max_tokens, 0 <= (max_tokens or 0) <= MAX_TOKENS, f"1 to {MAX_TOKENS}"),
    ):
        if not holds:
            raise InputError(f"--{flag} is {value}. Give {wanted}.")
    rows, questions = _read(input, output, _Question, ModelFolder(model))
    generator = Generator(model)
    outputs = generator.generate(
        [_prompt_of(row) for row in questions],
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        max_tokens=max_tokens,
    )
    if generator.cut_count:
        _log.warning("%d prompts were cut to fit.", generator.cut_count)
    gains = [
        {"response": o.answer or o.text.strip(), "rationale": o.rationale, "valid": o.valid}
        for (o,) in outputs
    ]
    _write(output, list(map(_extended, rows, gains)))


def _prompt_of(row: _Question) -> Prompt:
    return with_culture(as_prompt(row.prompt), getattr(row, "culture", ""))


def _read(
    input: epath.PathLike, output: epath.PathLike, kind: type[T], model: ModelFolder
) -> tuple[list[Row], list[T]]:
    """Each row as it was written, and as `kind` with whatever else the model reads."""
    more: dict[str, Any] = {what: Text for what in ("culture", "answer") if model.reads(what)}
    kind = create_model(kind.__name__, __base__=kind, **more)
    numbered = list(read_rows(as_path(input), names=field_names(kind)))
    parsed = [parse_row(row, kind, where=f"{input}, line {line}") for line, row in numbered]
    if not parsed:
        raise InputError(f"{input} has no rows. Add some, with the fields {required_fields(kind)}.")
    on_leader(lambda: check_writable(as_path(output)))
    use_compilation_cache()
    return [row for _, row in numbered], parsed


def _extended(row: Row, gains: Mapping[str, Any]) -> Row:
    """A field that the row has already, such as a rater's `score`, stays as `input_score`."""
    taken, kept = set(map(fold, [*row, *gains])), {}
    for key, value in row.items():
        if fold(key) in gains:
            while fold(key) in taken:
                key = f"input_{key}"
        kept[key] = value
    return kept | dict(gains)


def _write(output: epath.PathLike, rows: Sequence[Row]) -> None:
    def write() -> None:
        path = as_path(output)
        if path.suffix.lower() == ".csv":
            write_csv(path, [{key: _as_cell(value) for key, value in r.items()} for r in rows])
        else:
            write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    on_leader(write)
    _log.info("Wrote %d rows to %s", len(rows), output)


def _as_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
