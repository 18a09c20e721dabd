"""Chat templates for a base model, which has none."""

import os
from pathlib import Path
from typing import Any

from data_gen.common.errors import InputError

# Each turn ends with a control token, which no text can spell.
_TEMPLATES = {
    "plain": "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n"
    "{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}",
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
}


def template_for(tokenizer: Any, name: str) -> str:
    """The text of one of ours, or of a Jinja file."""
    if name == "chatml" and "<|im_end|>" not in tokenizer.get_added_vocab():
        raise InputError(f"{tokenizer.name_or_path} lacks ChatML's tokens. Use the template plain.")
    try:
        return _TEMPLATES.get(name) or Path(os.path.expanduser(name)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"The chat_template {name} can't be read ({error}). Give a Jinja file in UTF-8, or "
            f"{' or '.join(_TEMPLATES)}."
        ) from error
