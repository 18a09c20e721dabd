"""GRPO's dealings with text: each model's prompts, the host path, and rewards made from text."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from crisp_jax.config.rewards import CULTURE, GROUNDED
from crisp_jax.config.training import PolicyConfig
from crisp_jax.data.culture import told
from crisp_jax.data.examples import Example
from crisp_jax.data.token_store import TokenStore
from crisp_jax.data.tokens import Tokens, pad_tokens
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.rewards.functions import TextReward
from crisp_jax.rewards.grounding import JOINT, grounding_prompt, grounding_reply
from crisp_jax.rewards.json_fields import build_tables
from crisp_jax.rewards.scorer import scorer_limits
from crisp_jax.rewards.split import IdMap, build_id_map
from crisp_jax.sampling.format import Format, Output
from crisp_jax.sampling.generator import read_episodes, read_rollout
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.training.grpo.engine import Tokenisation, longest_reply
from crisp_jax.training.grpo.scoring import Replies


class Prompts(NamedTuple):
    """The same scenarios in each model's template. Only NGS's hold the norm."""

    policy: list[list[int]]
    judges: list[list[list[int]]]

    def of(self, chosen: Sequence[int], count: int = 0) -> "Prompts":
        """The chosen ones, then empty ones up to `count`."""
        empty: list[list[int]] = [[]] * (count - len(chosen))
        policy, *judges = (
            [np.asarray(rows[i]).tolist() for i in chosen] + empty
            for rows in (self.policy, *self.judges)
        )
        return Prompts(policy, judges)


def _as_text(example: Example) -> str:
    if isinstance(example.prompt, str):
        return example.prompt
    return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in example.prompt)


def _scoring_prompt(name: str, scorer: ModelFolder, example: Example) -> EncodedGroup:
    text = example.prompt if name == "rm" else grounding_prompt(_as_text(example), example.norm)
    ids = scorer.chat.scoring_prompt(text)
    return EncodedGroup(scorer.chat.cut_prompt(ids, scorer_limits(scorer)[0]), [])


class Texts:
    """The examples, as the policy and its judges are given them. Those go by their terms' names.

    `readings` is `Run.readings`. Without it, the judges read neither the culture nor the answer.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        settings: PolicyConfig,
        policy: ModelFolder,
        judges: Mapping[str, ModelFolder],
        rewards: Sequence[TextReward] = (),
        *,
        readings: Mapping[str, Mapping[str, bool]] | None = None,
        tokens: TokenStore | None = None,
        in_turns: bool = False,
    ) -> None:
        self.examples, self.policy, self.judges, self.rewards = examples, policy, judges, rewards
        self._settings, self._in_turns = settings, in_turns
        self._readers: dict[str, tuple[str, bool]] = {}  # Each judge's block, and if it is told.
        self.format = Format(policy.chat, settings.format, settings.instruction)
        self._with_answer = bool(readings and readings["ngs"]["answer"])
        self.longest_replies = [
            longest_reply(
                settings,
                scorer_limits(folder)[1],
                is_ngs=name == GROUNDED,
                with_answer=self._with_answer,
            )
            for name, folder in judges.items()
        ]
        tokens, limit = tokens or TokenStore(), settings.max_prompt_length
        asked = tokens(
            lambda example: self.format.encode_prompt(example.prompt, limit),
            told(examples, settings.reads_culture, "policy"),
            *("prompts", self.format.fingerprint, limit),
        )
        self.cut_count = sum(group.cut for group in asked)
        self.prompts = Prompts([group.prompt for group in asked], [])
        for term, folder in judges.items():
            name, is_told = "ngs" if term == GROUNDED else "rm", folder.reads("culture")
            if term in (CULTURE, GROUNDED):
                is_told = bool(readings and readings[name]["culture"])
            own, self._readers[term] = told(examples, is_told, name), (name, is_told)
            how = name, folder.chat.fingerprint, scorer_limits(folder)[0]
            groups = tokens(functools.partial(_scoring_prompt, name, folder), own, "prompts", *how)
            self.prompts.judges.append([group.prompt for group in groups])

    def tokenisation(self) -> Tokenisation:
        format, settings, end_ids = self.format, self._settings, self.policy.end_ids
        V, longest = self.policy.arch.vocab_size, max(map(len, self.prompts.policy))
        automaton = format.automaton(V, end_ids, constrain=settings.constrain)
        format.check_room(automaton, settings.max_response_length, settings.rationale_budget)
        fields = build_tables(format, automaton) if format.style == "json" else None
        return Tokenisation(end_ids, format.separator_ids, automaton, longest, fields)

    def id_maps(self) -> list[IdMap | None]:
        V, joint = self.policy.arch.vocab_size, JOINT * self._with_answer
        return [
            build_id_map(self.format, folder.chat, V, joint * (name == GROUNDED))
            for name, folder in self.judges.items()
        ]

    def replies(self, outputs: list[list[Output]]) -> Replies:
        """What `Scoring.split` gives, but by way of the text and each judge's own tokenizer."""
        valid: Any = np.array([[output.valid for output in group] for group in outputs])
        flat = [output for group in outputs for output in group]
        sections = []
        for name, width in zip(self.judges, self.longest_replies, strict=True):
            ids, length = pad_tokens(self._encode(name, flat), valid.size, width)
            sections.append(
                Tokens(ids.reshape(*valid.shape, width), length.reshape(valid.shape) * valid)
            )
        return Replies(sections, valid)

    def exchanges(self, term: str, example: Example, outputs: Sequence[Output]) -> EncodedGroup:
        """Outputs to any prompt, as that term's judge reads them."""
        name, is_told = self._readers[term]
        group = _scoring_prompt(name, self.judges[term], *told([example], is_told, name))
        return group._replace(responses=self._encode(term, outputs))

    def read(self, rollout: Rollout) -> list[list[Output]]:
        """The text of a rollout that is on the host."""
        return (read_episodes if self._in_turns else read_rollout)(rollout, self.format)

    def _encode(self, term: str, outputs: Sequence[Output]) -> list[list[int]]:
        texts = [
            grounding_reply(o.rationale, o.answer if self._with_answer else None)
            if term == GROUNDED
            else o.answer
            for o in outputs
        ]
        width = self.longest_replies[list(self.judges).index(term)]
        return self.judges[term].chat.encode_replies(texts, width)

    def own_rewards(
        self, chosen: Sequence[int], outputs: list[list[Output]]
    ) -> dict[str, np.ndarray]:
        """The terms that are made from text. Groups past the chosen ones are padding, and get 0."""
        examples, groups = [self.examples[i] for i in chosen], outputs[: len(chosen)]
        terms = {k: v for reward in self.rewards for k, v in reward(examples, groups).items()}
        padding = (0, len(outputs) - len(chosen)), (0, 0)
        return {name: np.pad(term, padding) for name, term in terms.items()}
