"""Mirrors a trainer's metrics to Weights & Biases, which is an optional extra."""

import importlib.util
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from crisp_jax.workdir.files import is_remote, read_json, write_json
from data_gen.common.errors import InputError

VERSION = 1


def check_wandb(project: str) -> None:
    if project and not importlib.util.find_spec("wandb"):
        raise InputError("logging.wandb_project needs W&B. Run: pip install 'crisp-jax[wandb]'")


class WandbRun:
    """One for each stage's folder, which keeps its id, so that a resume continues it.

    W&B reads its key, entity and mode from the environment.
    """

    def __init__(self, project: str, folder: epath.Path, settings: Mapping[str, Any]) -> None:
        check_wandb(project)
        import wandb

        if not (path := folder / "wandb.json").exists():
            write_json(path, {"version": VERSION, "id": uuid.uuid4().hex})
        try:
            self._run = wandb.init(
                project=project,
                id=read_json(path, VERSION)["id"],
                resume="allow",
                name=f"{folder.parent.name}/{folder.name}",
                group=folder.parent.parent.name,
                job_type=folder.name,
                config=dict(settings),
                allow_val_change=True,
                dir=None if is_remote(folder) else str(folder),
                reinit="create_new",
                settings=wandb.Settings(console="off", disable_git=True, quiet=True),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise InputError(
                f"W&B can't start ({error}). Set WANDB_API_KEY, or WANDB_MODE=offline."
            ) from error
        # W&B drops a row whose own step is not the highest yet, and a resume repeats some steps.
        self._run.define_metric("*", step_metric="step")

    def write(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        numbers = {f"{kind}/{k}": v for k, v in values.items() if isinstance(v, int | float)}
        self._run.log({"step": step, **numbers})

    def close(self) -> None:
        self._run.finish()
