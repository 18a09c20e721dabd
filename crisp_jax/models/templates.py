"""Chat templates for base models, and a fixed date for templates that print today's date."""

import datetime
import os
import re
from pathlib import Path
from typing import Any

from data_gen.common.errors import InputError

_TEMPLATES = {
    # In these two, each turn ends with a control token, which a message's text can never produce.
    "plain": "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n"
    "{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}",
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    # For a reward model with culture heads: a language model would go on to name a country.
    "typical": "{% for m in messages %}{{ '' if loop.first else ' ' }}{{ m.content }}{% endfor %}"
    "{% if messages[-1].role == 'assistant' %} is typical in{% endif %}",
}
# One date for every model and run, so that hosts, restarts and repeats all read the same prompts.
TEMPLATE_DATE = datetime.datetime(2025, 10, 14, 12)
_CLOCK = re.compile(r"""strftime_now\s*\(\s*(?:format\s*=\s*)?(["'])([^"']*)\1\s*\)""")


def template_for(tokenizer: Any, name: str) -> str:
    """Returns a template's text. `name` is that of one of ours, or the path of a Jinja file."""
    if name == "chatml" and "<|im_end|>" not in tokenizer.get_added_vocab():
        raise InputError(f"{tokenizer.name_or_path} lacks ChatML's tokens. Use the template plain.")
    try:
        return _TEMPLATES.get(name) or Path(os.path.expanduser(name)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"The chat_template {name} can't be read ({error}). Give a Jinja file in UTF-8, or "
            f"{' or '.join(_TEMPLATES)}."
        ) from error


def with_fixed_date(template: Any, model: str) -> Any:
    """Returns the template, or each of several named ones, with `TEMPLATE_DATE` written into it.

    The date is then part of the template's text, so transformers and vLLM read it from an export.
    """
    if isinstance(template, dict):
        return {name: with_fixed_date(text, model) for name, text in template.items()}
    fixed = _CLOCK.sub(lambda call: call[1] + TEMPLATE_DATE.strftime(call[2]) + call[1], template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise InputError(
            f"The chat template of {model} calls strftime_now with a format that isn't a plain "
            "string, so its date can't be fixed. Write a date in place of that call."
        )
    return fixed
