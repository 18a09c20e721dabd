"""Tells a served model the culture of a request."""

import functools
import logging

from crisp_jax.data.culture import as_trained, unseen_cultures, with_culture
from crisp_jax.models.cuts import Prompt, culture_in
from crisp_jax.models.io.folder import ModelFolder
from data_gen.common.errors import InputError

_log = logging.getLogger(__name__)


def told_culture(prompt: Prompt, culture: str, folder: ModelFolder) -> Prompt:
    """Returns the prompt with the culture's heading, unless it has one already.

    Raises:
        InputError: if the model needs a culture and has none, or was trained never to be told one.
    """
    if culture and not folder.reads("culture", True):
        raise InputError("This model wasn't trained to read a culture. Leave it out.")
    named = culture_in(prompt[-1:] if culture and not isinstance(prompt, str) else prompt)
    for unseen in unseen_cultures([named or culture], folder):
        _warn_once(f"{folder.name} wasn't trained on {unseen[:80]!r}.")
    if named:
        return prompt
    if not culture and folder.reads("culture"):
        raise InputError(
            'This model reads the culture. Send "culture", or start the server with --culture.'
        )
    return with_culture(prompt, culture and as_trained(culture, folder))


@functools.lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
