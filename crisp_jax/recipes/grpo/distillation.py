"""The teacher that `grpo.teacher` and `grpo.teacher_prompt` describe, and what it is shown."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jinja2
import jinja2.meta
import jinja2.sandbox

from crisp_jax.config.training import GrpoConfig, PolicyConfig
from crisp_jax.data.culture import with_cultures
from crisp_jax.data.grouping import Example
from crisp_jax.models.cuts import as_turns
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.rollout import EncodedPrompt
from data_gen.common.errors import InputError
from data_gen.common.progress import shown

_OWN_FIELDS = {"prompt", "culture", "norm"}


class Teaching(NamedTuple):
    """What a GRPO step needs for distillation.

    Attributes:
        model: the teacher, or None for the starting policy.
        show: returns what the teacher reads in place of one of the policy's prompts.
        longest_prompt: the tokens of the longest of those.
    """

    model: Model | None
    show: Callable[[EncodedPrompt], EncodedPrompt]
    longest_prompt: int


def longest_teacher_prompt(grpo: GrpoConfig, policy: PolicyConfig) -> int:
    """Returns the limit in tokens. Private context may take as many as the prompt itself."""
    return policy.max_prompt_length * (2 if grpo.teacher_prompt else 1)


class TeacherTemplate:
    """`grpo.teacher_prompt`, which writes the last turn that the teacher reads.

    Attributes:
        columns: those of the data's rows that it names.
    """

    def __init__(self, text: str) -> None:
        environment = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined)
        try:
            self._template = environment.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"grpo.teacher_prompt is no Jinja template ({error}).") from None
        names = jinja2.meta.find_undeclared_variables(environment.parse(text))
        if text and "prompt" not in names:
            raise InputError(
                "grpo.teacher_prompt leaves out the question. Write it as in "
                '"{{ norm }} {{ prompt }}".'
            )
        self._text, self.columns = text, names - _OWN_FIELDS

    def __call__(self, example: Example) -> Example:
        """Returns the example with its last turn rewritten. An empty field counts as missing."""
        if not self._text:
            return example
        *earlier, last = as_turns(example.prompt)
        own = {"prompt": last["content"], "culture": example.culture, "norm": example.norm}
        fields = [*example.columns.items(), *own.items()]
        try:
            text = self._template.render({k: v for k, v in fields if v is not None and v != ""})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(
                f"grpo.teacher_prompt fails on the prompt {last['content'][:60]!r} ({error}). Give "
                "every training row the columns that it names, or change it."
            ) from None
        return dataclasses.replace(example, prompt=[*earlier, {**last, "content": text}])


def teacher_folder(
    grpo: GrpoConfig, policy: PolicyConfig, start: ModelFolder
) -> ModelFolder | None:
    """Returns the model that `grpo.teacher` names, if it can read the policy's tokens."""
    if not (grpo.distill_weight and grpo.teacher):
        return None
    folder = ModelFolder(grpo.teacher).require_labels(0, "grpo.teacher")
    has_other_words = folder.chat.tokenizer.get_vocab() != start.chat.tokenizer.get_vocab()
    if has_other_words or (policy.constrain and folder.arch.vocab_size != start.arch.vocab_size):
        raise InputError(
            f"{folder.name} has another vocabulary than {start.name}, so it can't rate that one's "
            "tokens. Give a grpo.teacher of the same family."
        )
    return folder


def teaching(
    grpo: GrpoConfig,
    policy: PolicyConfig,
    start: ModelFolder,
    format: Format,
    training: Sequence[Example],
    model: Model | None,
) -> tuple[Teaching, int]:
    """Returns how the teacher is asked, and how many of its prompts for `training` are cut."""
    template, limit = TeacherTemplate(grpo.teacher_prompt), longest_teacher_prompt(grpo, policy)

    def encode(example: Example) -> tuple[list[int], int]:
        (told,) = with_cultures(
            [example], policy.reads_culture and bool(example.culture), "policy", start
        )
        ids, _, is_cut = format.encode_prompt(template(told).prompt, limit)
        return ids, is_cut

    def show(prompt: EncodedPrompt) -> EncodedPrompt:
        return EncodedPrompt(prompt.example, encode(prompt.example)[0])

    sizes = [(len(ids), cut) for ids, cut in map(encode, shown(training, "the teacher's prompts"))]
    return Teaching(model, show, max(sizes)[0]), sum(cut for _, cut in sizes)
