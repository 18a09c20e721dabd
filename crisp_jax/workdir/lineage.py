"""Follows `init_from` from one workdir to the next, and describes a branch from a checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from crisp_jax.config.shared import split_init_from
from crisp_jax.workdir.files import as_path, read_json
from crisp_jax.workdir.record import RECORD_FILE, saved_steps
from crisp_jax.workdir.results import is_workdir
from crisp_jax.workdir.stage import trained_inputs, trained_settings
from data_gen.common.errors import InputError
from data_gen.common.settings import differences, flatten

BRANCHED = "policy"  # The folder of the stage that a branch goes on with.
# These decide what a checkpoint's arrays are. With carry-over it holds unfinished groups too.
_FIXED = (
    *("grpo.lora_rank", "grpo.lora_alpha", "grpo.lora_experts"),
    *("grpo.train_layers", "grpo.optimizer"),
)
_FIXED_BY_CARRY_OVER = (
    *("seed", "grpo.batch_size", "grpo.group_size", "grpo.environment"),
    *("policy.max_response_length", "policy.format"),
)


def lineage(init_from: str) -> list[tuple[epath.Path, int]]:
    """Returns the workdir that `init_from` names, then the one that it started from, and so on.

    Each comes with the step at which it was branched from, or else 0.
    """
    found: list[tuple[epath.Path, int]] = []
    while init_from:
        name, step = split_init_from(init_from)
        workdir = as_path(name)
        if found and not is_workdir(workdir):  # A sweep that was moved has its shared stages still.
            workdir = found[-1][0].parent / workdir.name
        if workdir in dict(found) or not is_workdir(workdir):
            break
        found.append((workdir, step))
        init_from = _stored_init_from(workdir)
    return found


def _stored_init_from(workdir: epath.Path) -> str:
    """A stage's record comes first, since a later command may have stored another config."""
    records = sorted(workdir.glob(f"*/{RECORD_FILE}"))
    stored = [trained_settings(record.parent) for record in records]
    stored.append(read_json(workdir / "config.json")["config"])
    return next(filter(None, (settings.get("init_from") for settings in stored)), "")


@dataclasses.dataclass(frozen=True)
class Branch:
    """The point of an earlier GRPO run from which `init_from=WORKDIR@STEP` goes on.

    Attributes:
        workdir: the earlier run's.
        step: the checkpoint's.
        prompts: how many its steps had taken from the data by then.
        responses: how many they had trained on.
    """

    workdir: str
    step: int
    prompts: int
    responses: int

    @classmethod
    def named(cls, init_from: str) -> "Branch | None":
        """Returns the branch, or None if `init_from` names no step."""
        if not split_init_from(init_from)[1]:
            return None
        origins, prompts, responses = lineage(init_from), 0, 0
        # The earlier run may be a branch too, and each stretch has its own batch size.
        for (workdir, end), (_, start) in zip(origins, [*origins[1:], (None, 0)], strict=True):
            settings = trained_settings(workdir / BRANCHED)
            if not settings:
                raise InputError(f"{workdir} has no GRPO run to branch from. Leave out @{end}.")
            if split_init_from(settings.get("init_from", ""))[1] != start:
                raise InputError(
                    f"{workdir} is a branch of {settings['init_from']}, which is gone. Put it back."
                )
            taken = (end - start) * settings["grpo"]["batch_size"]
            prompts, responses = prompts + taken, responses + taken * settings["grpo"]["group_size"]
            if not start:
                break
        return cls(str(origins[0][0]), origins[0][1], prompts, responses)

    @property
    def folder(self) -> epath.Path:
        return as_path(self.workdir) / BRANCHED

    @property
    def checkpoint(self) -> epath.Path:
        return self.folder / "checkpoints" / str(self.step)

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises an InputError if the checkpoint is missing, or can't go on under `settings`."""
        if self.step not in (steps := saved_steps(self.checkpoint.parent)):
            raise InputError(
                f"{self.folder} has no checkpoint of step {self.step}. It has "
                f"{', '.join(map(str, sorted(steps))) or 'none'}. checkpoint.keep says how many a "
                "run keeps."
            )
        old, new = dict(flatten(trained_settings(self.folder))), dict(flatten(settings))
        keys = [*_FIXED, *(_FIXED_BY_CARRY_OVER if old["grpo.max_staleness"] else ())]
        if bool(old["grpo.max_staleness"]) != bool(new["grpo.max_staleness"]):
            keys.append("grpo.max_staleness")
        if changes := differences(*({key: own[key] for key in keys} for own in (old, new))):
            raise InputError(
                f"The checkpoint {self.checkpoint} can't go on with {'; '.join(changes)}. Undo "
                f"that, or leave out @{self.step} to start from the trained policy."
            )

    def notices(self, inputs: Mapping[str, str]) -> list[str]:
        """Returns a sentence if other data or scorers are read from here on.

        Raises an InputError if the starting policy differs, since that is the reference, and holds
        the frozen weights.
        """
        stored = trained_inputs(self.folder)
        changed = sorted(key for key, value in inputs.items() if stored.get(key, value) != value)
        if "policy" in changed:
            raise InputError(
                f"{self.folder} started from other weights than this branch would. Give the "
                "policy.model that it had, and don't train its sft or dpo further."
            )
        names = ", ".join(changed)
        return [f"After step {self.step} these differ from {self.workdir}: {names}."] * bool(names)
