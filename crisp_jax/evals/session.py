"""What an evaluation is given: the config, the run's data, and models by name."""

import collections
import copy
import functools
import json
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from crisp_jax import statistics
from crisp_jax.data import planted
from crisp_jax.evals.comparison import BASELINES
from crisp_jax.evals.models.api import ApiModel
from crisp_jax.evals.models.base import Model, Named
from crisp_jax.evals.models.local import LocalModel, RewardModel
from crisp_jax.evals.models.memo import Memo
from crisp_jax.evals.models.planted import PlantedJudge
from crisp_jax.evals.registry import NothingToTest, Unavailable, Untrained, evaluations
from crisp_jax.metrics import read_metrics
from crisp_jax.models.folder import ModelFolder
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.run import Run
from data_gen.errors import InputError
from data_gen.llm import Client
from data_gen.llm.config import checked, resolve_roles
from data_gen.records import content_id

T = TypeVar("T")
N = TypeVar("N", bound=Named)
POLICY_STAGES = ("policy", "dpo", "sft")
STAGES = ("rm", "ngs", *POLICY_STAGES)


class Session:
    """One call of `evaluate`. Naming a model checks it; its weights load on first use.

    Attributes:
        folder: WORKDIR/eval, which holds results and everything generated or judged.
        cuts: by model, the requests in which a text was cut to fit.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        self.folder = run.workdir / "eval"
        self.cuts: dict[str, set[str]] = collections.defaultdict(set)
        self._loaded: dict[Hashable, Any] = {}
        self._made: dict[Hashable, Any] = {}

    @property
    def runtime(self) -> Runtime:
        return self.run.runtime

    def options(self, name: str) -> Any:
        """An evaluation's block of the config, as an instance of its `options`."""
        kind = evaluations()[name].options
        if kind is None or name not in self.config.eval:
            raise InputError(
                f"The config has no eval.{name}. Register that evaluation, with its options, "
                "before the config is made."
            )
        return checked(kind, self.config.eval[name].to_dict(), f"eval.{name}")

    def models(self) -> list[Model]:
        """The models under test: `eval.models`, else the last policy trained and its start."""
        names = list(self.config.eval.models)
        if not names:
            stage = next(filter(self.run.trained, POLICY_STAGES), None)
            if stage is None:
                raise NothingToTest("No policy is trained here. Train one, or set eval.models.")
            names = ["base", stage]
        return self.listed("eval.models", names, self.model)

    def reward_models(self) -> list[RewardModel]:
        """The reward models under test: `eval.reward_models`, else the one that this run uses."""
        names = list(self.config.eval.reward_models) or [self.own_scorer("rm")]
        models = self.listed("eval.reward_models", names, self.reward_model)
        if taken := [model.label for model in models if model.label in BASELINES]:
            raise InputError(f"{taken[0]} is a baseline's name. Give that model as LABEL=NAME.")
        return models

    def own_scorer(self, stage: str) -> str:
        """The name of the "rm" or "ngs" that GRPO takes in this workdir."""
        key = {"rm": "reward_model", "ngs": "ngs_model"}[stage]
        if self.config.grpo[key]:
            return f"{stage}={self.config.grpo[key]}"
        if self.run.trained(stage):
            return stage
        raise NothingToTest(f"No {stage} is trained here. Run `crisp train-{stage}`.")

    def model(self, name: str, role: str = "subject") -> Model:
        """A language model by `[LABEL=]NAME`. "api:MODEL", or "api" alone, uses `role`'s server."""
        label, name = _split_label(name)
        if name == "api" or name.startswith("api:"):
            remote = name[4:] or resolve_roles(self.config.llm)[role].model
            Client(self.client_config(role, model=remote), self.folder)  # Checks the settings.
            return ApiModel(self, label or _default_label(remote), remote, role)
        folder, place = self._find(name, label)
        folder.require_labels(0, "a model that answers")
        return LocalModel(self, folder=folder, role=role, **place)

    def reward_model(self, name: str, labels: int = 1) -> RewardModel:
        """A reward model by `[LABEL=]NAME`; with two `labels`, an NGS."""
        label, name = _split_label(name)
        folder, place = self._find(name, label)
        return RewardModel(self, folder=folder.require_labels(labels, "this scorer"), **place)

    def judge(self, role: str = "judge") -> ApiModel:
        """The endpoint of a role that grades. Raises `Unavailable` if that has no model."""
        name = resolve_roles(self.config.llm)[role].model
        if not name:
            raise Unavailable(f"It needs a judge. Set --config.llm.roles.{role}.model=NAME.")
        Client(self.client_config(role), self.folder)  # Checks the settings.
        return ApiModel(self, role, name, role)

    def scenario_judge(self) -> ApiModel | PlantedJudge:
        """The judge of the run's scenarios. The planted world has a program, if no model is set."""
        unset = not resolve_roles(self.config.llm)["judge"].model
        return PlantedJudge() if unset and self.config.data.path == planted.NAME else self.judge()

    def limited(self, items: Sequence[T], limit: int = 0) -> list[T]:
        """At most `eval.limit` items, and `limit`, in order. A higher limit keeps a lower's."""
        most = min(n for n in (self.config.eval.limit, limit, len(items) + 1) if n)
        order = sorted(range(len(items)), key=lambda i: content_id(f"{self.config.seed} {i}"))
        return [items[i] for i in sorted(order[:most])]

    def mean(self, values: ArrayLike, clusters: Sequence[Hashable]) -> statistics.Estimate:
        """`statistics.mean`, with the config's number of resamples."""
        return statistics.mean(values, clusters, resamples=self.config.eval.resamples)

    @functools.cached_property
    def weights(self) -> dict[str, str]:
        """The fingerprint of each model trained in this workdir."""
        folders = {stage: self.run.trained(stage) for stage in STAGES}
        return {stage: folder.files.fingerprint() for stage, folder in folders.items() if folder}

    def client_config(self, role: str, **settings: Any) -> ConfigDict:
        """The `llm` block with some of a role's settings replaced, for calls to that role."""
        config = copy.deepcopy(self.config.llm).unlock()
        config.roles[role].update(settings)
        # The others are never called, and may lack a model or a key. Their prices still count.
        for other in set(config.roles) - {role}:
            config.roles[other].update(model="unused", base_url="http://localhost")
        return config

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, made only once for each key, such as a file that many read."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def memo(self, *identity: Any) -> Memo:
        """The store for one model with one set of options."""
        key = content_id(json.dumps([self.runtime.dtype, *identity]))
        return self.once(key, lambda: Memo(self.folder / "computed" / key))

    def loaded(self, key: Hashable, load: Callable[[], T]) -> T:
        """A model on the devices. The one unused for longest makes room for it."""
        if key not in self._loaded:
            while len(self._loaded) >= self.config.eval.loaded_models:
                del self._loaded[next(iter(self._loaded))]
        self._loaded[key] = self._loaded.pop(key, None) or load()
        return self._loaded[key]

    def _find(self, name: str, label: str) -> tuple[ModelFolder, dict[str, Any]]:
        """A model's folder, its label, and its place among a run's checkpoints."""
        stage, _, step = name.partition("@")
        if name == "base":
            last = next(filter(self.run.trained, POLICY_STAGES), "policy")
            return self.run.start_of(last), {"label": label or name, "line": last, "step": 0}
        if stage not in STAGES:
            folder = ModelFolder(name)
            return folder, {"label": label or _default_label(name)}
        if step:
            kept = self.snapshots(stage)
            if not step.isdecimal() or int(step) not in kept:
                raise Untrained(f"There is no {name}. The steps kept are: {kept or 'none'}.")
            folder = ModelFolder(self.run.workdir / stage / "snapshots" / str(int(step)))
            return folder, {"label": label or name, "line": stage, "step": int(step)}
        trained = self.run.trained(stage)
        if trained is None:
            raise Untrained(f"{self.run.workdir} has no trained {stage}. Train it first.")
        return trained, {"label": label or name, "line": stage, "step": self._last_step(stage)}

    def snapshots(self, stage: str) -> list[int]:
        """The steps at which a stage kept a model folder."""

        def find() -> list[int]:
            folder = self.run.workdir / stage / "snapshots"
            kept = list(folder.iterdir()) if folder.exists() else []
            return sorted(
                int(p.name) for p in kept if p.name.isdecimal() and (p / "config.json").exists()
            )

        return on_leader(find)

    def _last_step(self, stage: str) -> int | None:
        folder = self.run.workdir / stage
        return on_leader(lambda: max((row["step"] for row in read_metrics(folder)), default=None))

    def listed(self, key: str, names: Sequence[str], make: Callable[[str], N]) -> list[N]:
        """The models of a config key, with their snapshots if `eval.checkpoints` is set."""
        models: list[N] = []
        for name in names:
            model = make(name)
            if self.config.eval.checkpoints and _split_label(name)[1] in STAGES:
                steps = [step for step in self.snapshots(model.line) if step != model.step]
                models += [make(f"{model.line}@{step}") for step in steps]
            models.append(model)
        labels = [model.label for model in models]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise InputError(f"{key} has two models called {twice[0]}. Write each as LABEL=NAME.")
        return models


def _split_label(name: str) -> tuple[str, str]:
    found = re.fullmatch(r"([\w+ -]+)=(.+)", name.strip())
    return (found[1].strip(), found[2].strip()) if found else ("", name.strip())


def _default_label(name: str) -> str:
    """The end of a name, with its workdir if it is a stage's folder.

    A dot would split a key, and @ marks a snapshot.
    """
    parts = name.rstrip("/").split("/")
    return re.sub("[.@]", "_", "/".join(parts[-2:] if parts[-1] in STAGES else parts[-1:]))
