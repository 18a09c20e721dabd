"""Tells a model the culture."""

import dataclasses
from collections.abc import Sequence

from crisp_jax.data.examples import Example
from crisp_jax.models.chat import Prompt
from data_gen.common.cultures import culture_heading
from data_gen.common.errors import InputError


def with_culture(prompt: Prompt, culture: str) -> Prompt:
    """The prompt as a model with `reads_culture` takes it: the culture opens its last turn."""
    if not isinstance(prompt, str):
        *earlier, last = prompt
        return [*earlier, {**last, "content": str(with_culture(last["content"], culture))}]
    heading = culture_heading(culture) if culture else ""
    return heading + prompt.removeprefix(heading)  # Pairs from `paper_data` have it already.


def scene_of(example: Example) -> str:
    """Its prompt, less any culture that it was told."""
    return str(example.prompt).removeprefix(culture_heading(example.culture))


def told(examples: Sequence[Example], reads_culture: bool, block: str) -> list[Example]:
    """The examples, for the model of that block of the config."""
    if not reads_culture:
        return list(examples)
    if lacking := [example for example in examples if not example.culture]:
        raise InputError(
            f"{len(lacking)} of the data's prompts have no culture, such as "
            f"{str(lacking[0].prompt)[:60]!r}. Give each one, or set "
            f"--config.{block}.reads_culture=False."
        )
    return [dataclasses.replace(e, prompt=with_culture(e.prompt, e.culture)) for e in examples]
