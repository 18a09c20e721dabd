"""What both commands need of the terminal."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator


def escape_unprintable() -> None:
    """From now on, a character that the locale lacks prints as an escape, and raises no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def reader_may_leave() -> Iterator[None]:
    """Ends quietly if the output is piped to a program that stops reading, such as `head`."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        poll = select.poll()
        poll.register(sys.stdout, select.POLLOUT)
        if not any(event & select.POLLERR for _, event in poll.poll(0)):
            raise  # Of some other pipe or socket.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit.
