"""GRPO's dealings with text: each model's prompts, the host path, and a user's own rewards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from crisp_jax.config.training import PolicyConfig
from crisp_jax.data.examples import Example
from crisp_jax.data.tokens import Tokens, pad_tokens
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.rewards.functions import RewardFunction, call_reward
from crisp_jax.rewards.grounding import grounding_prompt
from crisp_jax.rewards.scorer import scorer_limits
from crisp_jax.sampling.format import Format, Output
from crisp_jax.training.grpo.engine import Tokenisation, longest_replies
from crisp_jax.training.grpo.scoring import Replies


class Prompts(NamedTuple):
    """The same scenarios in each model's template. Only NGS's hold the norm."""

    policy: list[list[int]]
    judges: list[list[list[int]]]

    def of(self, chosen: Sequence[int], count: int = 0) -> "Prompts":
        """The chosen ones, then empty ones up to `count`."""
        empty: list[list[int]] = [[]] * (count - len(chosen))
        policy, *judges = (
            [rows[i] for i in chosen] + empty for rows in (self.policy, *self.judges)
        )
        return Prompts(policy, judges)


class Texts:
    """The examples, as the policy and its judges (the reward model, then NGS) are given them."""

    def __init__(
        self,
        examples: Sequence[Example],
        settings: PolicyConfig,
        policy: ModelFolder,
        judges: Sequence[ModelFolder],
        extra_rewards: Sequence[RewardFunction] = (),
    ) -> None:
        self.examples, self.policy, self.judges = examples, policy, judges
        self.extra_rewards = extra_rewards
        self.format = Format(policy.chat, settings.format, settings.instruction)
        self.longest_replies = longest_replies(settings, [scorer_limits(j)[1] for j in judges])
        asked = [self.format.encode_prompt(e.prompt, settings.max_prompt_length) for e in examples]
        self.cut_count = sum(group.cut for group in asked)
        self.prompts = Prompts([group.prompt for group in asked], [])
        for is_ngs, folder in enumerate(judges):
            texts = [
                grounding_prompt(str(e.prompt), e.norm) if is_ngs else e.prompt for e in examples
            ]
            wholes, limit = map(folder.chat.scoring_prompt, texts), scorer_limits(folder)[0]
            self.prompts.judges.append([folder.chat.cut_prompt(ids, limit) for ids in wholes])

    def tokenisation(self) -> Tokenisation:
        return Tokenisation(
            self.policy.end_ids,
            self.format.separator_ids,
            self.format.marker_automaton(self.policy.arch.vocab_size),
            max(map(len, self.prompts.policy)),
        )

    def replies(self, outputs: list[list[Output]]) -> Replies:
        """What `Scoring.split` gives, but by way of the text and each judge's own tokenizer."""
        valid: Any = np.array([[output.valid for output in group] for group in outputs])
        sections = []
        for folder, name, width in zip(
            self.judges, ("answer", "rationale"), self.longest_replies, strict=False
        ):
            texts = [getattr(output, name) for group in outputs for output in group]
            ids, length = pad_tokens(folder.chat.encode_replies(texts, width), valid.size, width)
            sections.append(
                Tokens(ids.reshape(*valid.shape, width), length.reshape(valid.shape) * valid)
            )
        return Replies(sections, valid)

    def extra(self, chosen: Sequence[int], outputs: list[list[Output]]) -> np.ndarray:
        """The sum of the user's rewards. Groups past the chosen examples are padding, and get 0."""
        flat = [output for group in outputs[: len(chosen)] for output in group]
        repeated = [self.examples[i] for i in chosen for _ in outputs[0]]
        total = np.zeros((len(outputs), len(outputs[0])), np.float32)
        for fn in self.extra_rewards:
            total[: len(chosen)] += call_reward(fn, repeated, flat).reshape(len(chosen), -1)
        return total
