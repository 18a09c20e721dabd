"""What a scorer reads of a rollout: its own prompts, and its part of each response."""

import dataclasses
import functools
import sys
from collections.abc import Sequence

from crisp_jax.data.culture import with_cultures
from crisp_jax.data.grouping import Example
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.cuts import Prompt, Turns, culture_in, cut_to_fit
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.culture_heads import SHARED, head_of, split_head
from crisp_jax.rewards.grounding import JOINT, grounding_prompt, grounding_reply
from crisp_jax.rewards.translation import Translation, build_translation
from crisp_jax.sampling.format import Output
from crisp_jax.sampling.rollout import Rollout
from data_gen.common.errors import InputError

_END_ROOM = 4  # For what a usual template writes after a reply.
_TEMPLATE_ROOM = _END_ROOM + 4  # And for a first word that splits into more tokens.
_SHORTEST_PROMPT_LIMIT = 64


def longest_reply(
    max_tokens: int, rationale_budget: int, *, is_ngs: bool, reads_answer: bool, is_json: bool
) -> int:
    """Returns the most tokens of a response that a scorer with the policy's vocabulary reads."""
    if is_ngs and reads_answer:
        return max_tokens + 2 * _TEMPLATE_ROOM  # The words that join the two parts take room too.
    reads_only_the_budget = is_ngs and rationale_budget and not is_json
    return (rationale_budget if reads_only_the_budget else max_tokens) + _TEMPLATE_ROOM


class TextInputs:
    """Renders prompts and replies in a scorer's own template. Only its context cuts them.

    Args:
        folder, runtime: the scorer's.
        is_ngs: an NGS reads the norm and the rationale, and a reward model the answer.
        reads_culture: whether the culture opens each prompt.
        reads_answer: whether an NGS reads the answer before the rationale.
    """

    def __init__(
        self,
        folder: ModelFolder,
        runtime: Runtime,
        *,
        is_ngs: bool,
        reads_culture: bool,
        reads_answer: bool,
    ) -> None:
        self._folder, self._runtime, self._is_ngs = folder, runtime, is_ngs
        self._reads_culture, self._reads_answer = reads_culture, reads_answer
        self.longest_prompt = 0  # It only grows, and sizes the compiled programs.
        self._prepared: dict[tuple[int, str, str, str], list[int]] = {}
        self._translations: dict[tuple, Translation | None] = {}

    def prepare(self, examples: Sequence[Example], like: Rollout, store: TokenStore) -> int:
        """Tokenises the prompts of all rollouts to come, and returns how many had to be cut."""
        limit = self._prompt_limit(like)
        name = "ngs" if self._is_ngs else "heads" if self._folder.heads else "rm"
        encode, chat = functools.partial(self._encode_prompt, limit=limit), self._folder.chat
        groups = store(encode, self._as_read(examples), "prompts", name, chat.fingerprint, limit)
        for example, group in zip(examples, groups, strict=True):
            self._prepared[_key(example, limit)] = group.prompt
            self.longest_prompt = max(self.longest_prompt, len(group.prompt))
        return sum(group.cut for group in groups)

    def prompts(self, rollout: Rollout) -> list[list[int]]:
        """Returns the ids that come before the replies of each group."""
        limit, rows = self._prompt_limit(rollout), []
        for example in (prompt.example for prompt in rollout.prompts):
            ids = self._prepared.get(_key(example, limit))
            if ids is None:
                ids = self._encode_prompt(self._as_read([example])[0], limit).prompt
            if len(ids) > self.longest_prompt:  # A power of two, so that it seldom grows again.
                rounded = max(1 << (len(ids) - 1).bit_length(), _SHORTEST_PROMPT_LIMIT)
                self.longest_prompt = max(min(rounded, limit), len(ids))
            rows.append(ids)
        return rows

    def head(self, example: Example) -> int:
        """Returns the output of the scorer that rates this example's replies."""
        return head_of(example.culture or culture_in(example.prompt), self._folder.heads)

    @property
    def reply_room(self) -> int:
        """The tokens that the context leaves beside the longest prompt."""
        return self._folder.chat.context - self.longest_prompt

    def reply_width(self, rollout: Rollout) -> int:
        """Returns the room that each reply gets on the devices."""
        return min(self._longest_reply(rollout), self.reply_room)

    def translation(self, rollout: Rollout) -> Translation | None:
        """Returns the tables from the policy's ids to the scorer's, if it tokenises text alike."""
        if rollout.format is None:
            raise ValueError("The rollout's sampler had no tokenizer, so its text can't be scored.")
        key = rollout.format.fingerprint, len(rollout.automaton.kinds)
        if key not in self._translations:
            joint = JOINT if self._is_ngs and self._reads_answer else ""
            tables = build_translation(rollout.format, rollout.automaton, self._folder.chat, joint)
            self._translations[key] = self._runtime.replicate(tables)
        return self._translations[key]

    def replies(self, outputs: Sequence[Output]) -> list[list[int]]:
        """Returns the scorer's part of each output, tokenised from its text."""
        if not self._is_ngs:
            texts = [output.answer for output in outputs]
        else:
            texts = [
                grounding_reply(output.rationale, output.answer if self._reads_answer else None)
                for output in outputs
            ]
        return self._folder.chat.encode_replies(texts)

    def exchanges(self, example: Example, outputs: Sequence[Output]) -> list[EncodedGroup]:
        """Returns the outputs under their prompt: as one group, or one each if any must be cut."""
        chat, (example,) = self._folder.chat, self._as_read([example])
        whole, replies = self._encode_prompt(example, sys.maxsize).prompt, self.replies(outputs)
        if len(whole) + max(map(len, replies)) <= chat.context:
            return [EncodedGroup(whole, replies)]

        def alone(reply: list[int]) -> EncodedGroup:
            limit = max(chat.context - len(reply), chat.least_prompt)
            prompt = self._encode_prompt(example, limit).prompt
            is_cut = len(whole) + len(reply) > chat.context
            return EncodedGroup(prompt, [chat.cut_reply(reply, chat.context - len(prompt))], is_cut)

        return list(map(alone, replies))

    def _longest_reply(self, rollout: Rollout) -> int:
        beyond_usual = max(0, len(self._folder.chat.reply_suffix) - _END_ROOM)
        return beyond_usual + longest_reply(
            rollout.params.max_tokens,
            rollout.params.rationale_budget,
            is_ngs=self._is_ngs,
            reads_answer=self._reads_answer,
            is_json=rollout.format is not None and rollout.format.style == "json",
        )

    def _prompt_limit(self, rollout: Rollout) -> int:
        chat = self._folder.chat
        return max(chat.context - self._longest_reply(rollout), chat.least_prompt)

    def _as_read(self, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples with the culture in their prompts, if the scorer reads it."""
        if self._is_ngs and not all(example.norm for example in examples):
            raise InputError(
                f"{self._folder.name} is an NGS, and judges a rationale against a norm. Sample "
                "from Examples that have one."
            )
        # Prepared data may have a few rows with no culture, and other text may name its own.
        may_lack_it = self._prepared or all(culture_in(e.prompt) for e in examples)
        if may_lack_it and not any(example.culture for example in examples):
            return list(examples)
        block = "ngs" if self._is_ngs else "rm"
        return with_cultures(examples, self._reads_culture, block, self._folder)

    def _encode_prompt(self, example: Example, limit: int) -> EncodedGroup:
        chat = self._folder.chat

        def encode(turns: Turns) -> list[int]:
            return chat.scoring_prompt(_ngs_prompt(example, turns) if self._is_ngs else turns)

        prompt, _ = split_head(example.prompt, self._folder.heads)
        _, ids, is_cut = cut_to_fit(prompt, encode, limit, chat)
        return EncodedGroup(ids, [], int(is_cut))


@dataclasses.dataclass(frozen=True)
class IdInputs:
    """Stands in for `TextInputs` where there is no tokenizer, as in a plan or a benchmark.

    The scorer then reads the policy's own prompt ids.
    """

    tables: Translation
    longest_prompt: int
    longest_reply: int

    def prompts(self, rollout: Rollout) -> list[list[int]]:
        return [list(prompt.ids) for prompt in rollout.prompts]

    def head(self, example: Example) -> int:
        return SHARED

    def reply_width(self, rollout: Rollout) -> int:
        return self.longest_reply

    def translation(self, rollout: Rollout) -> Translation:
        return self.tables


def _key(example: Example, limit: int) -> tuple[int, str, str, str]:
    return limit, str(example.prompt), example.culture, example.norm


def _ngs_prompt(example: Example, turns: Turns) -> Prompt:
    """Returns the scenario and the norm, where `turns` are what a cut has left of the scenario."""
    if isinstance(example.prompt, str):
        return grounding_prompt(turns[0]["content"], example.norm)
    lines = (f"{turn['role'].title()}: {turn['content']}" for turn in turns)
    return grounding_prompt("\n\n".join(lines), example.norm)
