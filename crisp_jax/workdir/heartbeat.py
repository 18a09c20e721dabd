"""A sign of life, for other slices that wait for what this one is making."""

import contextlib
import threading
import time
from collections.abc import Iterator

from etils import epath

from crisp_jax.parallel.hosts import is_leader
from crisp_jax.workdir.files import write_json

VERSION = 1
SECONDS = 30.0
_FILE = "heartbeat.json"


@contextlib.contextmanager
def beating(folder: epath.Path) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(SECONDS):
            with contextlib.suppress(Exception):  # A lost beat is no reason to stop beating.
                write_json(folder / _FILE, {"version": VERSION, "time": time.time()})

    if is_leader():
        threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


class Listener:
    """It goes by changes to the file, and by its own clock: another machine's may be off."""

    def __init__(self, folder: epath.Path) -> None:
        self._path, self._beat, self._heard = folder / _FILE, b"", time.monotonic()

    def silent_minutes(self) -> float:
        if self._path.exists() and (beat := self._path.read_bytes()) != self._beat:
            self._beat, self._heard = beat, time.monotonic()
        return (time.monotonic() - self._heard) / 60
