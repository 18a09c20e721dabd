"""Reads a model's generation settings from its config.json and generation_config.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from crisp_jax.models.families.keys import TOKEN_RULES
from crisp_jax.workdir.files import parse, read_json

GENERATION_FILE = "generation_config.json"
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class _Ends(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    text_config: "_Ends | None" = None

    @property
    def ids(self) -> int | list[int] | None:
        """A multimodal model's are its text model's, unless it names its own."""
        if self.eos_token_id is None and self.text_config:
            return self.text_config.ids
        return self.eos_token_id


class Generation:
    """The generation settings of some folders in order, such as a base model and its adapter."""

    def __init__(self, folders: Sequence[Path]) -> None:
        paths = (folder / name for folder in folders for name in ("config.json", GENERATION_FILE))
        self._files = {path: read_json(path) for path in paths if path.exists()}

    @property
    def settings(self) -> dict[str, Any]:
        """The contents of the last generation_config.json."""
        own = [found for path, found in self._files.items() if path.name == GENERATION_FILE]
        return own[-1] if own else {}

    @property
    def end_ids(self) -> list[int]:
        """Every `eos_token_id` in any of the files."""
        named = (parse(path, found, _Ends).ids for path, found in self._files.items())
        lists = (ids if isinstance(ids, list) else [ids] for ids in named)
        return [i for ids in lists for i in ids if i is not None]

    @property
    def token_rules(self) -> dict[str, Any]:
        """The settings that ban, force or stop at tokens."""
        stated: Mapping[str, Any] = {k: v for own in self._files.values() for k, v in own.items()}
        return {k: v for k, v in stated.items() if k in TOKEN_RULES and _is_set(k, v)}

    @property
    def suggestions(self) -> dict[str, Any]:
        """The sampling settings that the model's authors suggest. We don't apply them."""
        stated = {key: self.settings.get(key) for key in _NEUTRAL}
        return {key: value for key, value in stated.items() if value not in (None, _NEUTRAL[key])}


def _is_set(key: str, value: Any) -> bool:
    """Returns whether a setting has an effect. Zero turns a length off, but is a valid token id."""
    return value is not None if key.endswith("_id") else bool(value)
