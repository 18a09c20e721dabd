"""A config and a workdir: where each stage finds its data and models, and leaves its results."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from crisp_configs import differences
from crisp_jax.data import planted
from crisp_jax.data.examples import Dataset
from crisp_jax.models.folder import ModelFolder
from crisp_jax.parallel.hosts import check_workdir, gather_json, on_leader
from crisp_jax.parallel.mesh import make_mesh
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.storage import as_path, cache_folder, check_version, parse, read_json, write_json
from crisp_jax.validation import validate_config
from data_gen.errors import InputError

VERSION = 1
_POLICY_STAGES = ("sft", "dpo", "policy")
_shared_dataset = contextvars.ContextVar[Dataset | None]("shared_dataset", default=None)


def make_runtime(config: ConfigDict, devices: list[Any] | None = None) -> Runtime:
    """The runtime that a config asks for, on this process's devices or the given ones."""
    mesh = make_mesh(config.mesh.data, config.mesh.fsdp, config.mesh.tensor, devices=devices)
    return Runtime.create(mesh, **runtime_options(config))


def runtime_options(config: ConfigDict) -> dict[str, Any]:
    options = {key: value for key, value in config.runtime.items() if key != "compilation_cache"}
    return options | {"sampling_tensor": config.mesh.sampling_tensor}


def use_compilation_cache(folder: str = "auto") -> None:
    """Keeps compiled programs between starts. JAX's own setting, if made, wins over "auto"."""
    if folder == "auto":
        folder = jax.config.values["jax_compilation_cache_dir"] or str(cache_folder() / "compiled")
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(folder) or None)


class Run:
    """Checks the config, the mesh and the workdir. Every host must make it."""

    def __init__(self, config: ConfigDict, workdir: epath.PathLike) -> None:
        leader, *others = gather_json(config.to_dict())
        for host, other in enumerate(others, 1):
            if changes := differences(leader, other):
                raise InputError(
                    f"Host {host}'s config differs from host 0's: {'; '.join(changes)}. "
                    "Start all hosts with the same command and the same code."
                )
        validate_config(config)
        self.config, self.workdir = config, as_path(workdir)
        self.runtime = make_runtime(config)
        use_compilation_cache(config.runtime.compilation_cache)
        check_workdir(self.workdir)
        on_leader(self._check_stored)

    def _check_stored(self) -> None:
        """Refuses, before any work, the files that `record` would overwrite or fail to read."""
        if (self.workdir / "config.json").exists() and not _is_workdir(self.workdir):
            raise InputError(
                f"{self.workdir} holds a config.json that is not a workdir's, and may be a "
                "model's. Give a new --workdir, or the one that holds this folder."
            )
        if self.config.init_from and not _is_workdir(as_path(self.config.init_from)):
            raise InputError(
                f"init_from is {self.config.init_from}, which is no workdir of a run. To start "
                "from a model's folder, give it as rm.model, ngs.model or policy.model."
            )
        self.results()

    @functools.cached_property
    def data_path(self) -> str:
        if self.config.data.path != planted.NAME:
            return self.config.data.path
        folder = self.workdir / "planted" / "data"
        world = planted.World(seed=self.config.data.seed, **self.config.planted)
        on_leader(lambda: world.write(folder))
        return str(folder)

    @functools.cached_property
    def dataset(self) -> Dataset:
        data = self.config.data
        shares = data.validation_share, data.test_share
        own = Dataset(self.data_path, data.seed, data.max_pairs, *shares)
        shared = _shared_dataset.get()
        return shared if shared and shared == own else own

    @contextlib.contextmanager
    def sharing_dataset(self) -> Iterator[None]:
        """Within the block, other runs on the same data take the records that this one has read."""
        token = _shared_dataset.set(self.dataset)
        try:
            yield
        finally:
            _shared_dataset.reset(token)

    def named_model(self, name: str) -> ModelFolder:
        """The model that a config value names."""
        if name != planted.NAME:
            return ModelFolder(name)
        folder = self.workdir / "planted" / f"model-{self.config.seed}"
        planted.write_model(folder, self.config.seed, self.runtime)
        return ModelFolder(folder)

    def trained(self, stage: str) -> ModelFolder | None:
        """The model that `stage` left in this workdir, or else in `init_from`."""
        return _finished(self.workdir, stage) or _finished(self.config.init_from, stage)

    def start_of(self, stage: str) -> ModelFolder:
        """The weights that `stage` starts from.

        These are the same stage's in `init_from`; else, for a policy, the latest earlier stage's;
        else the model that the config names.
        """
        found = _finished(self.config.init_from, stage)
        if stage not in _POLICY_STAGES:
            return found or self.named_model(self.config[stage].model)
        for earlier in reversed(_POLICY_STAGES[: _POLICY_STAGES.index(stage)]):
            found = found or self.trained(earlier)
        return (found or self.named_model(self.config.policy.model)).require_labels(0, "a policy")

    def scorer(self, stage: str) -> ModelFolder | None:
        """The reward model ("rm") or NGS ("ngs") that GRPO scores with, if there is one."""
        name = self.config.grpo.reward_model if stage == "rm" else self.config.grpo.ngs_model
        found = ModelFolder(name) if name else self.trained(stage)
        return found and found.require_labels(1 if stage == "rm" else 2, f"GRPO's {stage}")

    def require_reward_model(self) -> ModelFolder:
        found = self.scorer("rm")
        if found is None:
            raise InputError(
                f"{self.workdir} has no reward model. Run `crisp train-rm` there first, or name "
                "one with --config.grpo.reward_model."
            )
        return found

    def record(self, figures: Mapping[str, float], *, replacing: str = "") -> None:
        """Merges figures into results.json, and keeps the resolved config beside it.

        Older figures whose keys start with `replacing` are dropped.
        """

        def write() -> None:
            old = self.results().items()
            kept = {k: v for k, v in old if not (replacing and k.startswith(replacing))}
            kept |= {key: float(value) for key, value in figures.items()}
            finite = {key: value for key, value in sorted(kept.items()) if math.isfinite(value)}
            write_json(self.workdir / "results.json", {**finite, "version": VERSION})
            resolved = {"version": VERSION, "config": self.config.to_dict()}
            write_json(self.workdir / "config.json", resolved)

        on_leader(write)

    def results(self) -> dict[str, float]:
        path = self.workdir / "results.json"
        stored = read_json(path, VERSION) if path.exists() else {}
        stored.pop("version", None)
        return parse(path, stored, dict[str, float])


def _is_workdir(folder: epath.Path) -> bool:
    path = folder / "config.json"
    stored = read_json(path) if path.exists() else {}
    if "config" in stored:
        check_version(path, stored, VERSION)
    return "config" in stored


def _finished(workdir: epath.PathLike, stage: str) -> ModelFolder | None:
    folder = as_path(workdir) / stage
    return ModelFolder(folder) if workdir != "" and (folder / "config.json").exists() else None
