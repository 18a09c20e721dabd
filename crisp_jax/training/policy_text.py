"""Given replies as a policy's own tokens: what SFT and DPO share."""

from typing import Any

from crisp_jax.config.training import PolicyConfig
from crisp_jax.data.examples import Example
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.sampling.format import Format


def policy_notes(format: Format, policy: PolicyConfig) -> dict[str, Any]:
    """What a trained policy remembers, so that it is later asked as it was in training."""
    kept = policy.model_dump(include={"max_response_length", "rationale_budget", "reads_culture"})
    constrain = policy.constrain and format.style == "json"
    return {
        "format": format.style,
        "instruction": format.instruction,
        "constrain": constrain,
        **kept,
    }


def encode_replies(
    example: Example, format: Format, end_id: int, policy: PolicyConfig
) -> EncodedGroup:
    """The example's responses as the policy would sample them. A cut keeps the end token."""
    prompt = format.encode_prompt(example.prompt, policy.max_prompt_length)
    rationales = example.rationales or [""] * len(example.responses)
    replies = list(map(format.encode_output, rationales, example.responses))
    room = policy.max_response_length - 1
    cut = prompt.cut + sum(len(ids) > room for ids in replies)
    return EncodedGroup(prompt.prompt, [[*ids[:room], end_id] for ids in replies], cut)
