"""One trainer's folder in a workdir: what it was started with, and what may change since."""

import contextlib
import importlib.metadata
from collections.abc import Iterator, Mapping
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from crisp_configs import differences
from crisp_jax.config import LATER_KEYS
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.run import Run
from crisp_jax.storage import explain_full_disk, is_remote, parse, read_json, write_json
from crisp_jax.training.checkpoints import saved_steps
from data_gen.errors import InputError

VERSION = 1
# These change how a run is computed or watched, or where it ends, but not what it is.
_MAY_CHANGE = (
    *("mesh", "remat", "attention", "logit_chunk", "compilation_cache", "logging", "checkpoint"),
    *(
        "row_tokens",
        "slots",
        "micro_batch_size",
        "rollout_micro_batch_size",
        "score_micro_batch_size",
    ),
    *("steps", "epochs", "responses", "eval_every", "eval_prompts"),
)
_SHARED = ("seed", "init_from", "data", "planted", "mesh", "runtime", "logging", "checkpoint")
_OWN = {
    "rm": ("rm",),
    "ngs": ("ngs",),
    "sft": ("sft", "policy"),
    "dpo": ("dpo", "policy"),
    "policy": ("grpo", "policy", "calibration"),
}
_PACKAGES = ("crisp-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "transformers")


class _Record(BaseModel):
    """run.json. A stage that has finished has a step and results."""

    settings: dict[str, Any]
    starts: list[dict[str, Any]] = []
    step: int = 0
    results: dict[str, float] | None = None


def check_settings(run: Run, name: str) -> None:
    """Refuses a config that contradicts the one that the stage was started with."""
    Stage(run, name, inputs={})


class Stage:
    """The folder `name` of a run, whose run.json records its config, inputs and results.

    `inputs` are fingerprints of the data and of the models that the stage reads.
    """

    def __init__(self, run: Run, name: str, inputs: Mapping[str, str]) -> None:
        self.run, self.name, self.folder = run, name, run.workdir / name
        config = run.config.to_dict()
        self._settings = {key: config[key] for key in _SHARED + _OWN[name]}
        self._settings["fingerprint"] = dict(inputs)
        self._record = on_leader(self._read_record)

    def _read_record(self) -> dict[str, Any]:
        path, checkpoints = self.folder / "run.json", self.folder / "checkpoints"
        if not path.exists():
            return {}
        record = parse(path, read_json(path, VERSION), _Record).model_dump(exclude_none=True)
        if not ("results" in record or saved_steps(checkpoints)):
            return {}  # An attempt that left nothing binds nobody.
        for section in LATER_KEYS.keys() & record["settings"].keys():
            record["settings"][section] = LATER_KEYS[section] | record["settings"][section]
        if refused := differences(record["settings"], self._settings, ignore=_MAY_CHANGE):
            raise InputError(
                f"{self.folder} was started with other settings or inputs:\n  "
                + "\n  ".join(refused)
                + "\nUndo the change, or use a new --workdir. With "
                f"--config.init_from={self.run.workdir} that starts from this one's weights."
            )
        return record

    def is_finished(self, last_step: int) -> bool:
        return "results" in self._record and self._record["step"] >= last_step

    @property
    def results(self) -> dict[str, float]:
        return self._record["results"]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Records this start, and keeps a second process out. A bucket has no such lock."""
        lock = FileLock(self.folder / ".lock", timeout=0)

        def start() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                if not is_remote(self.folder):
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

        on_leader(start)
        try:
            self.run.record({})
            with explain_full_disk():
                yield
        finally:
            lock.release()

    def finish(self, step: int, results: dict[str, float]) -> dict[str, float]:
        self.run.record(results, replacing=f"{self.name}.")
        self._record |= {"step": step, "results": results}
        on_leader(self._write)
        return results

    def _write(self) -> None:
        write_json(self.folder / "run.json", {**self._record, "version": VERSION})
