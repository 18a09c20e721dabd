"""How likely a model is to give each of a few answers: by log-probabilities, or else by votes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from data_gen.llm.client import Client, gather
from data_gen.llm.replies import Reply

YES_NO = ("Yes", "No")
_LEAST_MASS = 0.5  # Below this, the model mostly meant to open with something else.


class Weights(NamedTuple):
    """A probability for each label, or none at all if no reply gave a label."""

    probabilities: list[float]
    from_votes: bool = False


async def weigh(
    client: Client, role: str, prompt: str, labels: Sequence[str], *, votes: int, raw: bool = False
) -> Weights:
    """The distribution of a role's answer over one-token labels. The role needs temperature 1.

    One call is enough if the endpoint gives log-probabilities and the reply opens with its
    answer. Otherwise `votes` replies are sampled and counted. Raises `CallFailed` as `chat` does.
    With `raw`, log-probabilities are not rescaled to sum to 1.
    """
    first = await client.chat(role, prompt, top_logprobs=20)
    masses = _opening_masses(first, labels)
    if sum(masses) >= _LEAST_MASS:
        return Weights([mass / max(sum(masses), raw) for mass in masses])
    others = await gather(*(client.chat(role, prompt, sample=n) for n in range(1, votes)))
    said = [label for reply in (first, *others) if (label := read_label(reply.text, labels))]
    return Weights([said.count(label) / len(said) for label in labels] if said else [], True)


def read_label(text: str, labels: Sequence[str]) -> str | None:
    """The label that opens a text, else the only one in it. None if there is none, or several.

    A letter counts only as a capital that is no word of the sentence, and a digit only by itself.
    """
    found = {label: match for label in labels if (match := re.search(_pattern(label), text))}
    opening = [name for name, match in found.items() if not re.search(r"\w", text[: match.start()])]
    chosen = opening or list(found)
    return chosen[0] if len(chosen) == 1 else None


def _pattern(label: str) -> str:
    word = re.escape(label) if len(label) == 1 else f"(?i:{re.escape(label)})"
    in_sentence = r"(?! [a-z])" if label.casefold() in ("a", "i", "no") else ""
    return rf"(?<!\w)(?<!\d[.,]){word}(?![\w'’]|[.,]\d){in_sentence}"


def _opening_masses(reply: Reply, labels: Sequence[str]) -> list[float]:
    """Each label's probability at the reply's first token, after any markup such as ** or (."""
    text = reply.text
    for candidates in reply.top_logprobs:
        likeliest = max(candidates, key=candidates.__getitem__, default="").strip()
        if re.search(r"\w", likeliest) or not text.startswith(likeliest):
            words = [(re.sub(r"\W", "", t).casefold(), p) for t, p in candidates.items()]
            return [sum(math.exp(p) for w, p in words if w == x.casefold()) for x in labels]
        text = text.removeprefix(likeliest).lstrip()
    return []
