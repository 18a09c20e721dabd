"""A reward model with a head for each culture, which is chosen where others read the culture.

Its first output is shared by all cultures, and each further one is what its culture adds. The
network sees no culture, so one pass over a response scores it in all of them.
"""

from collections.abc import Sequence

import jax
import numpy as np

from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.cuts import Prompt, culture_in, without_culture
from crisp_jax.models.model import Model
from data_gen.common.cultures import known_spelling

SHARED = 0
_START_SCALE = 0.3  # Of a language model's logits, which are far surer than its guesses are right.


def head_of(culture: str, heads: Sequence[str]) -> int:
    """Returns the output that holds a culture's score. One with no head gets the shared score."""
    known = known_spelling(culture, heads) if culture else None
    return SHARED if known is None else 1 + heads.index(known)


def split_head(prompt: Prompt, heads: Sequence[str]) -> tuple[Prompt, int]:
    """Returns what a model with these heads reads of a prompt, and the head that is asked."""
    if not heads:
        return prompt, SHARED
    return without_culture(prompt), head_of(culture_in(prompt), heads)


def with_named_heads(model: Model, heads: Sequence[str]) -> Model:
    """Returns the model with new heads, each of which starts as the logit of its culture's name.

    What the language model knows of cultures is then in its scores from the first step.
    """
    folder, old = model.folder, model.params["score.weight"]
    is_untied = "lm_head.weight" in folder.files.tensors
    name = "lm_head.weight" if is_untied else "model.embed_tokens.weight"
    shape = folder.arch.vocab_size, folder.arch.width

    def direction(culture: str) -> np.ndarray:
        ids = folder.chat.tokenizer.encode(f" {culture}", add_special_tokens=False)
        rows = [folder.files.read(name, shape, (slice(i, i + 1), slice(None))) for i in ids]
        return np.concatenate(rows).astype(np.float32).mean(0)

    named = np.stack(list(map(direction, heads)))
    weight = np.pad(_START_SCALE * (named - named.mean(0)), ((1, 0), (0, 0)))
    new = jax.make_array_from_callback(old.shape, old.sharding, weight.__getitem__)
    return model.with_params({**model.params, "score.weight": new})


def join_prompts(
    groups: Sequence[EncodedGroup],
) -> tuple[list[EncodedGroup], list[tuple[int, list[int]]]]:
    """Returns a group for each distinct prompt, with each distinct response to it once.

    The second result has, for each given group, the place of its prompt and those of its responses.
    """
    joined: dict[tuple[int, ...], tuple[int, dict[tuple[int, ...], int]]] = {}
    places = []
    for group in groups:
        i, known = joined.setdefault(tuple(group.prompt), (len(joined), {}))
        places.append((i, [known.setdefault(tuple(ids), len(known)) for ids in group.responses]))
    return [EncodedGroup(list(p), list(map(list, own))) for p, (_, own) in joined.items()], places
