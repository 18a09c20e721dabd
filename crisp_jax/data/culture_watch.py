"""Compares the cultures that a finished model is asked about with those it was trained on."""

import logging

from crisp_jax.data.culture import as_trained, unseen_cultures
from crisp_jax.models.cuts import Prompt, as_turns, culture_in
from crisp_jax.models.io.folder import ModelFolder
from data_gen.common.cultures import culture_heading, culture_key

_MOST_WARNINGS, _LONGEST_NAME = 1024, 80  # A server's clients may name any number of cultures.
_log = logging.getLogger(__name__)


class CultureWatch:
    """Warns once of each culture that is new to a model, and of any that it is not told."""

    def __init__(self, model: ModelFolder) -> None:
        self._model = model
        self._warned: set[str] = set()

    def read(self, prompt: Prompt) -> Prompt:
        """Returns the prompt, with its heading's culture spelled as the model was trained on it."""
        model, culture = self._model, culture_in(prompt)
        if not model.reads("culture"):
            return prompt
        if not culture:
            self._warn("untold", f"{model.name} reads the culture, but a prompt names none.")
            return prompt
        self.note(culture)
        given, trained = culture_heading(culture), culture_heading(as_trained(culture, model))
        turns = [
            {**turn, "content": trained + turn["content"].removeprefix(given)}
            if turn["content"].startswith(given)
            else turn
            for turn in as_turns(prompt)
        ]
        return turns[0]["content"] if isinstance(prompt, str) else turns

    def unread(self, culture: str) -> None:
        """Notes a culture that came with a prompt, and that the model is not told."""
        self._warn(
            "unread",
            f"{self._model.name} wasn't trained to read a culture, so it is not told {culture} or "
            "any other. It goes by the prompt's own words.",
        )
        self.note(culture)

    def note(self, culture: str) -> None:
        """Warns if the model was not trained on this culture."""
        if unseen_cultures([culture], self._model):
            name = culture[:_LONGEST_NAME]
            self._warn(f"new {culture_key(name)}", f"{self._model.name} wasn't trained on {name}.")

    def _warn(self, about: str, message: str) -> None:
        if about not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(about)
            _log.warning("%s", message)
