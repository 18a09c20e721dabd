"""Why an evaluation can't run."""

from data_gen.common.errors import InputError


class Unavailable(InputError):
    """What an evaluation needs is absent. It is left out, unless it was asked for by name."""


class Untrained(InputError):
    """A model is not trained yet. That is no mistake in a check that comes before training."""


class NothingToTest(Untrained, Unavailable):
    """The config names no model, and the workdir has none of its own."""
