"""One trainer's folder in a workdir: what it was started with, and what may change since."""

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from filelock import FileLock, Timeout
from pydantic import BaseModel

from crisp_jax.config.block import FREE, LATER, Block
from crisp_jax.config.stage import Stage
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.workdir.files import is_remote, parse, read_json, write_json
from crisp_jax.workdir.lease import Lease
from crisp_jax.workdir.results import Results
from data_gen.common.errors import InputError
from data_gen.common.files import explain_full_disk
from data_gen.common.settings import differences

VERSION = 1
CHECKPOINT_NOTES = "notes.json"
_PACKAGES = ("crisp-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "transformers")
_log = logging.getLogger(__name__)


class _Record(BaseModel):
    """run.json. A stage that has finished has a step and results."""

    settings: dict[str, Any]
    starts: list[dict[str, Any]] = []
    step: int = 0
    results: dict[str, float] | None = None


def saved_steps(checkpoints: epath.Path) -> list[int]:
    """The steps of the checkpoints whose saving was finished, newest first."""
    names = (notes.parent.name for notes in checkpoints.glob(f"*/{CHECKPOINT_NOTES}"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def trained_settings(folder: epath.Path) -> dict[str, Any]:
    """The part of the config that a stage's folder was trained with."""
    return {key: value for key, value in _settings(folder).items() if key != "fingerprint"}


def trained_inputs(folder: epath.Path) -> dict[str, str]:
    """The fingerprints of what a stage read, if it has left a model or a checkpoint."""
    has_left = (folder / "config.json").exists() or saved_steps(folder / "checkpoints")
    return _settings(folder).get("fingerprint", {}) if has_left else {}


def _settings(folder: epath.Path) -> dict[str, Any]:
    path = folder / "run.json"
    return read_json(path, VERSION).get("settings", {}) if path.exists() else {}


class StageFolder:
    """Keeps a stage's run.json, and refuses settings that contradict the ones recorded there.

    Args:
        stage: one that trains a model.
        results: of the workdir.
        settings: the blocks and values that the stage reads, by key.
        inputs: fingerprints of its data and of the models that it reads.
    """

    def __init__(
        self, stage: Stage, results: Results, settings: Mapping[str, Any], inputs: Mapping[str, str]
    ) -> None:
        self.stage, self.folder, self._results = stage, results.workdir / stage.leaves, results
        self._blocks = {key: value for key, value in settings.items() if isinstance(value, Block)}
        plain = {key: block.model_dump() for key, block in self._blocks.items()}
        self._settings = {**settings, **plain, "fingerprint": dict(inputs)}
        self._record = on_leader(self._read_record)
        self._lease: Lease | None = None

    def _read_record(self) -> dict[str, Any]:
        path, checkpoints = self.folder / "run.json", self.folder / "checkpoints"
        if not path.exists():
            return {}
        record = parse(path, read_json(path, VERSION), _Record).model_dump(exclude_none=True)
        if not ("results" in record or saved_steps(checkpoints)):
            return {}  # An attempt that left nothing binds nobody.
        stored, free = record["settings"], []
        for name, block in self._blocks.items():
            stored[name] = block.marked(LATER) | stored.get(name, {})
            free += [f"{name}.{key}" for key in block.marked(FREE)]
        if refused := differences(stored, self._settings, ignore=free):
            raise InputError(
                f"{self.folder} was started with other settings or inputs:\n  "
                + "\n  ".join(refused)
                + "\nUndo the change, or use a new --workdir. With "
                f"--config.init_from={self._results.workdir} that starts from this one's weights."
            )
        return record

    def is_finished(self, last_step: int) -> bool:
        if "results" in self._record and (step := self._record["step"]) > last_step:
            _log.warning("%s stays as it is, at step %d and not %d.", self.folder, step, last_step)
        return "results" in self._record and self._record["step"] >= last_step

    @property
    def results(self) -> dict[str, float]:
        return self._record.get("results", {})

    @contextlib.contextmanager
    def running(self, last_step: int) -> Iterator[None]:
        """Records this start, and keeps a second job out."""
        lock = FileLock(self.folder / ".lock", timeout=0)

        def start() -> None:
            if (reached := max(saved_steps(self.folder / "checkpoints"), default=0)) > last_step:
                raise InputError(
                    f"{self.folder} is at step {reached}, past the {last_step} asked for. Set "
                    f"--config.{self.stage.name}.steps={reached} to end there, or a new --workdir."
                )
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                if str(self.folder).startswith("gs://"):
                    self._lease = Lease(self.folder)
                    self._lease.acquire()
                elif not is_remote(self.folder):
                    lock.acquire()
            except Timeout as error:
                raise InputError(
                    f"Another process is training in {self.folder}. Wait, or use a new --workdir."
                ) from error
            old = self._record
            this = {
                "changes": differences(old.get("settings", {}), self._settings),
                "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            }
            self._record = {"settings": self._settings, "starts": [*old.get("starts", ()), this]}
            self._write()

        try:
            on_leader(start)
            self._results.record({})
            with explain_full_disk():
                yield
        finally:
            lock.release()
            if self._lease:
                self._lease.release()
            self._lease = None

    def confirm(self) -> None:
        """Ends this job, before it writes, if another has taken its folder over."""
        if self._lease:
            self._lease.confirm()

    def finish(self, step: int, figures: Mapping[str, float]) -> dict[str, float]:
        """Records the figures, and returns them under their keys in results.json."""
        results = {f"{self.stage.leaves}.{key}": value for key, value in figures.items()}
        self._results.record(results, replacing=f"{self.stage.leaves}.")
        self._record |= {"step": step, "results": results}
        on_leader(self._write)
        return results

    def _write(self) -> None:
        write_json(self.folder / "run.json", {**self._record, "version": VERSION})
