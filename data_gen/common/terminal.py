"""What both commands need of the terminal."""

import io
import sys


def escape_unprintable() -> None:
    """From now on, a character that the locale lacks prints as an escape, and raises no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
