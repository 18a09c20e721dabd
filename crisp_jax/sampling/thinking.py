"""Finds out from a chat template whether a model thinks before it answers, and with which tags."""

from typing import NamedTuple

from crisp_jax.models.chat import Chat, Prompt


class ThinkBlock(NamedTuple):
    """How a model writes its thinking. Outputs are read as if its tags were the usual ones."""

    opening_tag: str
    closing_tag: str
    opening: str  # All that comes before the thought.
    closing: str  # All that comes between the thought and the answer.


USUAL_BLOCK = ThinkBlock("<think>", "</think>", "<think>\n", "\n</think>\n\n")
_GEMMAS_BLOCK = ThinkBlock("<|channel>", "<channel|>", "<|channel>thought\n", "<channel|>")
_COHERES_OPENING = "<|START_RESPONSE|>"


def own_block(chat: Chat) -> ThinkBlock | None:
    """Returns the block that the model's template provides for, if any.

    Such a template opens a block, or closes one to turn thinking off. One that only takes thoughts
    out of earlier replies is no sign of thinking, except R1's and Gemma 4's, which open their own.
    """
    asked = "".join(chat.render("?", enable_thinking=on) for on in (True, False))
    template = str(chat.tokenizer.chat_template)
    if "<|think|>" in asked and _GEMMAS_BLOCK.closing_tag in template:
        return _GEMMAS_BLOCK
    is_r1 = "<｜Assistant｜>" in asked and USUAL_BLOCK.closing_tag in template
    return USUAL_BLOCK if is_r1 or USUAL_BLOCK.opening_tag in asked else None


def generation_prompt(chat: Chat, prompt: Prompt, *, enable_thinking: bool) -> str:
    """Returns the templated text after which the model writes its thinking or its answer."""
    if not chat.before_reply.endswith(_COHERES_OPENING):
        return chat.render(prompt, enable_thinking=enable_thinking)
    # Some of Cohere's templates leave this token to the model, or call the switch `reasoning`.
    text = chat.render(prompt, enable_thinking=False, reasoning=False)
    return text.removesuffix(_COHERES_OPENING) + _COHERES_OPENING


def can_think(chat: Chat) -> bool:
    """Returns whether the model has a think block, by its template or by its training here."""
    return chat.was_trained_to_think or own_block(chat) is not None


def thinks_unasked(chat: Chat) -> bool:
    """Returns whether the model thinks when `enable_thinking` is left to its template."""
    return can_think(chat) and chat.render("?") == chat.render("?", enable_thinking=True)
