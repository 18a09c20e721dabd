"""Orbax checkpoints: written in the background, whole or not at all, restored onto any mesh.

A checkpoint counts once its notes.json exists. That is written last and removed first, so nothing
is renamed, and a disk and a bucket behave alike.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from etils import epath

from crisp_jax.parallel.hosts import gather_json, is_leader, on_leader
from crisp_jax.storage import check_version, is_remote, write_json
from crisp_jax.training.update import TrainState
from data_gen.errors import InputError

VERSION = 1
_NOTES = "notes.json"
_log = logging.getLogger(__name__)


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the checkpoints whose saving was finished, newest first."""
    names = (notes.parent.name for notes in folder.glob(f"*/{_NOTES}"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


class Checkpoints:
    """The newest `keep` states of one trainer. Every host must make each call."""

    def __init__(self, folder: epath.Path, *, keep: int) -> None:
        self.folder, self._keep = folder if is_remote(folder) else folder.resolve(), keep
        self._handler = ocp.StandardCheckpointHandler()
        in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
        self._writer = ocp.AsyncCheckpointer(self._handler, atomicity_options=in_place)
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the arrays are off the devices. Older checkpoints go when this is whole."""
        self._wait()
        notes = {"version": VERSION, "checksum": int(_checksum(state))}
        with self._explained():
            args = ocp.args.StandardSave(_as_tree(state))
            self._writer.save(self.folder / str(step) / "state", args=args, force=True)
        self._saving = self._background.submit(self._commit, step, notes)

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest sound checkpoint, laid out as `like`, whose arrays it frees. None if none."""
        steps = on_leader(lambda: saved_steps(self.folder))
        if not steps:
            return None
        abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, _as_tree(like))
        jax.tree.map(lambda x: x.delete(), like)
        for i, step in enumerate(steps):
            state, fault = self._read(self.folder / str(step), abstract)
            if not fault:
                on_leader(lambda damaged=steps[:i]: self._remove(damaged))  # type: ignore[misc]
                return state
            _log.warning("Checkpoint %s is damaged (%s).", self.folder / str(step), fault)
        raise InputError(
            f"Every checkpoint in {self.folder} is damaged. Restore one, or remove that folder "
            "to train from the start."
        )

    def close(self) -> None:
        """Waits for the last save."""
        with self._background:
            self._wait()
            self._writer.close()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._explained():
                saving.result()

    def _commit(self, step: int, notes: dict[str, int]) -> None:
        self._writer.wait_until_finished()  # For every host's shards.
        if is_leader():
            write_json(self.folder / str(step) / _NOTES, notes)
            present = {int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()}
            self._remove(sorted(present - set(saved_steps(self.folder)[: self._keep])))

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            (self.folder / str(step) / _NOTES).unlink(missing_ok=True)
            (self.folder / str(step)).rmtree(missing_ok=True)

    def _read(self, path: epath.Path, abstract: Any) -> tuple[TrainState | None, str]:
        """The state, or else what is wrong with it. A fault on one host is a fault on all."""
        fault = ""
        try:
            notes = json.loads((path / _NOTES).read_bytes())
            check_version(path, notes, VERSION)
            checksum = notes["checksum"]
            # The handler waits for no other host, so one may fail here while the rest succeed.
            tree = self._handler.restore(path / "state", args=ocp.args.StandardRestore(abstract))
        except InputError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for bad files.
            fault = f"{type(error).__name__}: {str(error)[:200]}"
        if fault := max(gather_json(fault)):
            return None, fault
        state = TrainState(**tree | {"adam": optax.ScaleByAdamState(**tree["adam"])})
        return (state, "") if int(_checksum(state)) == checksum else (None, "a wrong checksum")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, InputError):  # A lost host is no mistake of the user's.
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(
                f"A checkpoint could not be written to {self.folder} ({str(error)[:200]}). The one "
                "before it is intact: free some space, and run the same command again."
            ) from error


def _as_tree(state: TrainState) -> dict[str, Any]:
    tree = state._asdict() | {"adam": state.adam._asdict()}
    return {name: part for name, part in tree.items() if part is not None}


@jax.jit
def _checksum(state: TrainState) -> jax.Array:
    """The wrapping sum of all 32-bit words, which is the same on any mesh."""
    leaves = (x.astype(int) if x.dtype == bool else x for x in jax.tree.leaves(state))
    words = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in leaves)
    return jnp.stack([x.sum() for x in words]).sum()
