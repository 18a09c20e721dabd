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


def _scoring_prompt(name: str, scorer: ModelFolder, example: Example) -> EncodedGroup:
    text = example.prompt if name == "rm" else grounding_prompt(str(example.prompt), example.norm)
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
    ) -> None:
        self.examples, self.policy, self.judges, self.rewards = examples, policy, judges, rewards
        self._settings = settings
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
            own = told(examples, is_told, name)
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
        answers = [output.answer for output in flat]
        reasons = [
            grounding_reply(o.rationale, o.answer if self._with_answer else None) for o in flat
        ]
        sections = []
        for (name, folder), width in zip(self.judges.items(), self.longest_replies, strict=True):
            texts = reasons if name == GROUNDED else answers
            ids, length = pad_tokens(folder.chat.encode_replies(texts, width), valid.size, width)
            sections.append(
                Tokens(ids.reshape(*valid.shape, width), length.reshape(valid.shape) * valid)
            )
        return Replies(sections, valid)

    def own_rewards(
        self, chosen: Sequence[int], outputs: list[list[Output]]
    ) -> dict[str, np.ndarray]:
        """The terms that are made from text. Groups past the chosen ones are padding, and get 0."""
        examples, groups = [self.examples[i] for i in chosen], outputs[: len(chosen)]
        terms = {k: v for reward in self.rewards for k, v in reward(examples, groups).items()}
        padding = (0, len(outputs) - len(chosen)), (0, 0)
        return {name: np.pad(term, padding) for name, term in terms.items()}
