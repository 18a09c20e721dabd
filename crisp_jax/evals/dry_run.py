"""Counts what evaluations would ask of each model, by running them on stand-ins that only count."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from crisp_jax.evals.models.api import ApiModel
from crisp_jax.evals.models.base import Choice, Model
from crisp_jax.evals.models.labels import Verdict
from crisp_jax.evals.models.local import LocalModel, RewardModel
from crisp_jax.evals.session import Session
from crisp_jax.models.chat import Prompt
from crisp_jax.sampling.format import Output
from data_gen.agents import Agent
from data_gen.llm.choices import Weights
from data_gen.llm.config import resolve_roles
from data_gen.llm.replies import estimate_tokens, format_instruction
from data_gen.records import content_id

ANSWER_TOKENS, FIELD_TOKENS = 300, 40  # Assumed of an answer, and of each text in a typed reply.


class Count(NamedTuple):
    evaluation: str
    model: str
    is_endpoint: bool
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0


class DrySession(Session):
    """A request that an earlier evaluation has made is not counted again, as it is not sent."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.evaluation, self.counts, self._seen = "", dict[Any, Count](), set[str]()
        self._roles = resolve_roles(self.llm)

    def model(self, name: str, role: str = "subject") -> Model:
        found = super().model(name, role)
        return (_CountedApi if found.is_endpoint else _CountedLocal)(**vars(found))

    def judge(self, role: str = "judge") -> ApiModel:
        return _CountedApi(**vars(super().judge(role)))

    def reward_model(self, name: str, labels: int = 1) -> RewardModel:
        return _CountedScorer(**vars(super().reward_model(name, labels)))

    def embedder(self, model: str, key: str) -> Callable[[Sequence[str]], np.ndarray]:
        return lambda texts: np.ones((len(texts), 1))

    def count(self, model: Any, text: str, output_tokens: int, *how: Any) -> str:
        """Returns the request's key."""
        key, is_endpoint = content_id(model.label, text, repr(how)), isinstance(model, ApiModel)
        if key not in self._seen:
            self._seen.add(key)
            tokens, at = (estimate_tokens(text), output_tokens), (self.evaluation, model.label)
            cost = self._roles[model.role].cost(*tokens) if is_endpoint else 0.0
            old = self.counts.get(at, Count(*at, is_endpoint))
            self.counts[at] = Count._make(
                [*old[:3], *map(sum, zip(old[3:], (1, *tokens, cost), strict=True))]
            )
        return key


class _Counted:
    bench: Any

    def answer(self, prompts: Sequence[Prompt], *, n: int = 1, **how: Any) -> list[list[Any]]:
        most = self.bench.settings.max_tokens or how.get("max_tokens") or ANSWER_TOKENS
        length = min(most, ANSWER_TOKENS)

        def output(prompt: Prompt, sample: int) -> Output:
            key = self.bench.count(self, _text(prompt), length, sample, sorted(how.items()))
            half = _filler(key, length // 2)
            return Output(half * 2, half, half, True)

        return [[output(prompt, sample) for sample in range(n)] for prompt in prompts]

    def ask(
        self, agent: Agent[Any], rows: Sequence[Mapping[str, Any]], *, sample: int = 0
    ) -> list[Any]:
        kind, replies = TypeAdapter(agent.reply), []
        schema = kind.json_schema()
        for row in rows:
            text = agent.render(self.bench.templates, **row) + format_instruction(agent.reply)
            reply = _instance(schema, schema.get("$defs", {}), content_id(text, str(sample)))
            self.bench.count(self, text, estimate_tokens(json.dumps(reply)), sample)
            try:
                replies.append(kind.validate_python(reply))
            except ValidationError:
                replies.append(None)
        return replies

    propose = Model.propose

    def weigh(self, choices: Sequence[Choice], **how: Any) -> list[Any]:
        return [self._even(prompt, labels, 0, Weights) for prompt, labels in choices]

    def classify(
        self, prompts: Sequence[str], labels: Sequence[str], *, sample: int = 0
    ) -> list[Any]:
        return [self._even(prompt, labels, sample, Verdict) for prompt in prompts]

    def _even(self, prompt: str, labels: Sequence[str], sample: int, kind: Callable) -> Any:
        self.bench.count(self, prompt, 1, sample)
        return kind([1 / len(labels)] * len(labels), kind is Verdict)


@dataclasses.dataclass
class _CountedApi(_Counted, ApiModel):
    pass


@dataclasses.dataclass
class _CountedLocal(_Counted, LocalModel):
    pass


@dataclasses.dataclass
class _CountedScorer(RewardModel):
    bench: Any

    def score(self, groups: Sequence[tuple[Prompt, Sequence[str]]]) -> list[np.ndarray]:
        keys = [[self.bench.count(self, _text(p) + t, 0) for t in texts] for p, texts in groups]
        return [np.array([int(key, 16) / 16 ** len(key) for key in own]) for own in keys]


def _text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)


def _filler(key: str, tokens: int) -> str:
    """Text of about that length, which differs from request to request as real replies do."""
    return key + " the" * max(tokens - 4, 0)


def _instance(schema: Mapping[str, Any], named: Mapping[str, Any], key: str) -> Any:
    """A plain value that a JSON schema allows."""
    if "$ref" in schema:
        return _instance(named[schema["$ref"].rpartition("/")[2]], named, key)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return _instance(choices[0], named, key)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    match schema.get("type"):
        case "object":
            return {
                k: _instance(own, named, key) for k, own in schema.get("properties", {}).items()
            }
        case "array":
            return [_instance(schema.get("items", {}), named, key)] * schema.get("minItems", 1)
        case "integer" | "number":
            return schema.get("minimum", 0)
        case "boolean":
            return False
    return _filler(key, FIELD_TOKENS)[: schema.get("maxLength")]
