"""Writes the data's replies in a policy's own format and ids, for SFT and DPO."""

from collections.abc import Sequence
from typing import Any

from crisp_jax.config.training import PolicyConfig
from crisp_jax.data.examples import Example
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.chat import OWN_THINKING, Chat, EncodedGroup
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.thinking import can_think


def policy_notes(format: Format, policy: PolicyConfig) -> dict[str, Any]:
    """Returns the notes that are saved with a policy, so that it is later asked as in training."""
    kept = policy.model_dump(include={"max_response_length", "rationale_budget", "reads_culture"})
    constrain = policy.constrain and format.style == "json"
    return {
        "format": format.style,
        "instruction": format.instruction,
        "constrain": constrain,
        **kept,
    }


def format_for(examples: Sequence[Example], chat: Chat, policy: PolicyConfig) -> Format:
    """Returns the format in which these replies are trained.

    If none has a rationale, "json" and "auto" give way to the replies as they are written.
    """
    style = policy.format
    if style in ("json", "auto") and not any(any(example.rationales) for example in examples):
        style = "think" if shows_thinking(examples, chat) else "plain"
    return Format(chat, style, policy.instruction_for(style))


def format_notices(format: Format, policy: PolicyConfig) -> list[str]:
    """Returns a sentence if the replies could not be written in `policy.format`."""
    if policy.format in ("auto", format.style):
        return []
    return [f"The replies have no rationales, so policy.format is {format.style} here."]


def shows_thinking(examples: Sequence[Example], chat: Chat) -> bool:
    """Returns whether the model has a think block, and some reply opens with one."""
    replies = (text for example in examples for text in example.responses)
    return can_think(chat) and any(map(OWN_THINKING.match, replies))


def encode_replies(
    examples: Sequence[Example],
    format: Format,
    end_id: int,
    policy: PolicyConfig,
    store: TokenStore,
) -> list[EncodedGroup]:
    """Returns each example's responses as the policy would sample them, with the end token."""
    limit, room = policy.max_prompt_length, policy.max_response_length - 1

    def encode(example: Example) -> EncodedGroup:
        prompt = format.encode_prompt(example.prompt, limit)
        rationales = example.rationales or [""] * len(example.responses)
        replies = list(map(format.encode_output, rationales, example.responses))
        cut = prompt.cut + sum(len(ids) > room for ids in replies)
        return EncodedGroup(prompt.prompt, [[*ids[:room], end_id] for ids in replies], cut)

    return store(encode, examples, "replies", format.fingerprint, end_id, limit, room)
