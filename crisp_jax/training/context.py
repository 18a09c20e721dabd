"""What the stages of one workdir share: the devices, the data, and each other's models."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping, Sequence

from etils import epath

from crisp_jax.config.shared import Shared
from crisp_jax.config.stage import Stage, Trains
from crisp_jax.config.training import BLOCKS
from crisp_jax.data import blend, planted
from crisp_jax.data.examples import Dataset
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.io import adapters
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel.hosts import is_leader, on_leader
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.workdir.files import as_path
from crisp_jax.workdir.lineage import BRANCHED, lineage
from crisp_jax.workdir.results import Results
from crisp_jax.workdir.stage import is_from_first_release, trained_inputs, trained_settings
from data_gen.common.errors import InputError
from data_gen.common.files import files_in

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What a recipe is given. A model is named by its folder in the workdir, such as "rm".

    Attributes:
        shared: the blocks of the config that every stage reads.
        stages: all that exist, in order.
        names: the models that the config names, under each stage's `base` and `stand_in`, and
            their templates, under `BASE.chat_template`.
        unused: the scorers that `grpo.rewards` does without.
        readings: by `base`, whether the config has that model read the "culture" and the "answer".
            None leaves it to the model and the data.
    """

    shared: Shared
    runtime: Runtime
    results: Results
    stages: Sequence[Stage]
    names: Mapping[str, str]
    readings: Mapping[str, Mapping[str, bool | None]]
    unused: Collection[str] = ()

    @property
    def workdir(self) -> epath.Path:
        return self.results.workdir

    def on(self, runtime: Runtime) -> "RunContext":
        """Returns the same run on another mesh, or with other kernels."""
        return dataclasses.replace(self, runtime=runtime)

    @functools.cached_property
    def models(self) -> dict[str, Trains]:
        return {stage.leaves: stage.trains for stage in self.stages if stage.trains}

    @functools.cached_property
    def origins(self) -> list[tuple[epath.Path, int]]:
        """The `lineage` of `init_from`. A run that release 0.1 began looks at its first alone."""
        found = lineage(self.shared.init_from)
        if found[1:] and any(is_from_first_release(self.workdir / name) for name in self.models):
            return found[:1]
        return found

    @functools.cached_property
    def data_path(self) -> str:
        data, sizes = self.shared.data, self.shared.planted
        if (folder := made_data(data.path, self.workdir)) is None:
            return data.path
        if data.path.startswith(blend.PREFIX):
            on_leader(lambda: blend.Survey.read(data).write(folder, data.seed))
            return str(folder)
        world = planted.World(
            seed=data.seed,
            cultures=sizes.cultures,
            situations=sizes.situations,
            scenarios=sizes.scenarios,
            english=sizes.english,
        )
        on_leader(lambda: world.write(folder))
        return str(folder)

    @functools.cached_property
    def dataset(self) -> Dataset:
        earlier = [workdir for workdir, _ in self.origins]
        return Dataset.from_config(
            self.shared.data,
            path=self.data_path,
            split_folders=[folder / "splits" for folder in (self.workdir, *earlier)],
            skipped_in=self.workdir,
            list_skipped=is_leader(),
        )

    @property
    def tokens(self) -> TokenStore:
        return TokenStore(self.workdir / "tokens")

    def trained(self, model: str) -> ModelFolder | None:
        """Returns the finished model in this workdir, or else the one in `init_from`."""
        return _finished(self.workdir, model) or self._inherited(model)

    def _inherited(self, model: str) -> ModelFolder | None:
        """Returns the model from the nearest earlier workdir that has trained one from its base.

        A branch takes up its origin's GRPO at a step, and so passes over the policy that it left.
        """
        kin = [name for name, own in self.models.items() if own.base == self.models[model].base]
        for workdir, step in self.origins:
            if not (step and model == BRANCHED) and (found := _finished(workdir, model)):
                return found
            if not step and any(_finished(workdir, name) for name in kin):
                break
        return None

    def start_of(self, model: str) -> ModelFolder:
        """Returns the weights that a model's training starts from.

        These are the same model's in `init_from`; else those of the latest earlier stage with the
        same base; else that base.
        """
        trains, order = self.models[model], list(self.models)
        found = self._inherited(model)
        for earlier in reversed(order[: order.index(model)]):
            if not found and self.models[earlier].base == trains.base:
                found = self.trained(earlier)
        found = self._going_on_from(found, model) if found else self._named(trains.base)
        found.resumes_first_release = is_from_first_release(self.workdir / model)
        return found if trains.labels else found.require_labels(0, "a policy")

    def _going_on_from(self, found: ModelFolder, model: str) -> ModelFolder:
        """Returns a trained model as the start of `model`, unless the config names another."""
        base, inputs = self.models[model].base, self._inputs_of(model)
        stored = on_leader(lambda: trained_settings(as_path(found.name))).get(base, {})
        named, origin = self.names[base], stored.get("model", self.names[base])
        if not inputs and as_path(named) not in (as_path(origin), as_path(found.name)):
            if named != BLOCKS[base].model_fields["model"].default:
                raise InputError(
                    f"{base}.model is {named}, but {model} would start from {found.name}, which "
                    f"was trained from {origin}. To go on from that, set --config.{base}.model="
                    f"{origin}. To start from {named}, use a new --workdir with no init_from, and "
                    "name any scorers to keep as grpo.reward_model and grpo.ngs_model."
                )
            _log.warning("%s starts from %s, and not from %s.", model, found.name, named)
        found, template = self.as_used_by(model, found), self.names.get(f"{base}.chat_template")
        is_new = template and template != stored.get("chat_template")
        return ModelFolder(found.name, template) if template and is_new else found

    def keep_if_used(self, model: str) -> None:
        """Copies aside a model that is to be trained further, if another was trained with it."""
        if not (folder := _finished(self.workdir, model)):
            return
        weights, source = folder.files.fingerprint(), self.workdir / model
        users = [n for n in self.models if n != model and weights in self._inputs_of(n)]
        target = self.workdir / "kept" / f"{model}-{weights}"

        def copy() -> None:
            for name in (adapters.FOLDER, adapters.KEPT_FOLDER):
                if (source / name).exists():
                    (target / name).mkdir(parents=True, exist_ok=True)
                    for file in files_in(source / name):
                        file.copy(target / name / file.name, overwrite=True)
            target.mkdir(parents=True, exist_ok=True)
            for file in sorted(files_in(source), key=lambda file: file.name == "config.json"):
                if not file.name.startswith((".", "metrics", "run.", "lease.")):
                    file.copy(target / file.name, overwrite=True)

        if users:
            _log.warning("%s stays with this %s, which is kept in %s.", users[0], model, target)
            on_leader(copy)

    def as_used_by(self, user: str, found: ModelFolder) -> ModelFolder:
        """Returns the model as it was when `user` was trained with it."""
        names = (f"{as_path(found.name).name}-{weights}" for weights in self._inputs_of(user))
        return next(filter(None, (_finished(self.workdir / "kept", name) for name in names)), found)

    def _inputs_of(self, model: str) -> list[str]:
        inputs = on_leader(lambda: trained_inputs(self.workdir / model))
        return [value for key, value in inputs.items() if key != "extra_rewards"]

    def stand_in(self, model: str) -> str:
        """Returns the name of the model that the config puts in this one's place, if any."""
        return self.names.get(self.models[model].stand_in, "")

    def find(self, model: str) -> ModelFolder | None:
        """Returns the model's stand-in, or else the trained one, if there is either."""
        name, trains = self.stand_in(model), self.models[model]
        found = ModelFolder(name) if name else self.trained(model)
        if found is None:
            return None
        found.require_labels(trains.labels, f"this run's {model}")
        for what, wanted in self.readings[trains.base].items():
            if wanted is not None and found.reads(what, wanted) != wanted:
                raise InputError(
                    f"{found.name} was trained {'without' if wanted else 'to read'} the {what}. "
                    f"Set --config.{trains.base}.reads_{what}={not wanted}, or train another."
                )
        return found

    def require(self, model: str) -> ModelFolder:
        if found := self.find(model):
            return found
        trains = self.models[model]
        command = next(stage.command for stage in self.stages if stage.leaves == model)
        other = f", or name one with --config.{trains.stand_in}" if trains.stand_in else ""
        raise InputError(
            f"{self.workdir} has no {trains.title.lower()}. Run `crisp {command}` there "
            f"first{other}."
        )

    def _named(self, base: str) -> ModelFolder:
        name, template = self.names[base], self.names.get(f"{base}.chat_template", "")
        if name != planted.NAME:
            return ModelFolder(name, template)
        folder = self.workdir / "planted" / f"model-{self.shared.seed}"
        planted.write_model(folder, self.shared.seed, self.runtime)
        return ModelFolder(folder, template)


def made_data(path: str, workdir: epath.Path) -> epath.Path | None:
    """Returns the folder of any records that a run writes for this `data.path`."""
    if path.startswith(blend.PREFIX):
        return workdir / "blend" / "data"
    return workdir / "planted" / "data" if path == planted.NAME else None


def _finished(workdir: epath.PathLike, model: str) -> ModelFolder | None:
    folder = as_path(workdir) / model
    return ModelFolder(folder) if (folder / "config.json").exists() else None
