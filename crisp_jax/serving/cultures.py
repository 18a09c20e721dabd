"""Tells a served model the culture of a request."""

from crisp_jax.data.culture import as_trained, with_culture
from crisp_jax.data.culture_watch import CultureWatch
from crisp_jax.models.cuts import Prompt, culture_in
from crisp_jax.models.io.folder import ModelFolder
from data_gen.common.errors import InputError


class CultureTeller:
    """Puts a request's culture in its prompt. `default` is for requests that name none."""

    def __init__(self, folder: ModelFolder, default: str = "") -> None:
        self._folder, self._default, self._watch = folder, default, CultureWatch(folder)

    def told(self, prompt: Prompt, culture: str = "") -> Prompt:
        """Returns the prompt with the culture's heading, unless it has one already.

        Raises:
            InputError: if the model needs a culture and has none, or was trained to be told none.
        """
        folder, culture = self._folder, culture or self._default
        if culture and not folder.reads("culture", True):
            raise InputError("This model wasn't trained to read a culture. Leave it out.")
        named = culture_in(prompt[-1:] if culture and not isinstance(prompt, str) else prompt)
        self._watch.note(named or culture)
        if named:
            return prompt
        if not culture and folder.reads("culture"):
            raise InputError(
                'This model reads the culture. Send "culture", or start the server with --culture.'
            )
        return with_culture(prompt, culture and as_trained(culture, folder))
