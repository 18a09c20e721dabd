"""Reads what the models under test were trained on, in this workdir and in others."""

import functools
import tempfile
from collections.abc import Callable, Collection, Iterator

from etils import epath

from crisp_jax.config.shared import DataConfig
from crisp_jax.data.examples import Dataset, Example, in_split
from crisp_jax.evals.context import EvalContext, split_label
from crisp_jax.evals.trained_on import TrainingData
from crisp_jax.training.context import made_data
from crisp_jax.workdir.files import as_path
from crisp_jax.workdir.lineage import lineage
from crisp_jax.workdir.stage import trained_settings
from data_gen.common.errors import InputError
from data_gen.common.settings import checked
from data_gen.records import dataset_path
from data_gen.records.descriptors import FILE_NAME, read_descriptors

_READERS: dict[str, Callable[[Dataset], list[Example]]] = {
    "rm": Dataset.comparisons,
    "ngs": Dataset.groundings,
    "sft": functools.partial(Dataset.demonstrations, min_score=1, grounded_only=False),
    "dpo": Dataset.comparisons,
    "policy": Dataset.prompts,
}


def training_data(context: EvalContext, stages: Collection[str]) -> TrainingData:
    """Returns what these stages were trained on, in any workdir of a tested model."""
    data = TrainingData()
    for workdir, stage in trained_stages(context, stages):
        read = functools.partial(_train_split, context, workdir, stage)
        try:
            for example in context.once(("train split", str(workdir), stage), read):
                data.add(example)
        except InputError as error:
            context.provenance.warnings.append(
                f"The test rows are not checked against what {workdir / stage} was trained on. "
                f"{error}"
            )
    return data


def trained_stages(
    context: EvalContext, stages: Collection[str]
) -> Iterator[tuple[epath.Path, str]]:
    """Yields each (workdir, stage) that a model under test may descend from."""
    run = context.run
    workdirs = [run.workdir, *(workdir for workdir, _ in run.origins)]
    for name in _model_names(context):
        folder = as_path(name)
        folder = folder.parent.parent if folder.parent.name == "snapshots" else folder
        if folder.name in stages and (folder / "run.json").exists():
            workdirs.append(folder.parent)
    found = set()
    for workdir in workdirs:  # The list grows as it is read.
        for stage in stages:
            folder = workdir / stage
            if (place := str(folder.resolve())) not in found and (folder / "config.json").exists():
                found.add(place)
                yield workdir, stage
                earlier = lineage(trained_settings(folder).get("init_from", ""))
                workdirs += [origin for origin, _ in earlier]


def _model_names(context: EvalContext) -> list[str]:
    """Returns the names that the config gives for the models under test, without their labels."""
    names = *context.settings.models, *context.settings.reward_models, context.run.stand_in("rm")
    return [split_label(name)[1] for name in names if name]


def _train_split(context: EvalContext, workdir: epath.Path, stage: str) -> list[Example]:
    settings = trained_settings(workdir / stage)
    if settings.get("grpo", {}).get("environment") == "encounters":
        return []  # It reads no dataset, and the encounters know their own splits.
    if workdir == context.run.workdir:
        return _read(context.run.dataset, stage)
    if "data" not in settings:
        raise InputError("It has no run.json that names its data.")
    data = checked(DataConfig, settings["data"], "data")
    path = str(made_data(data.path, workdir) or data.path)
    with tempfile.TemporaryDirectory() as scratch:  # Nothing is written into another workdir.
        dataset = Dataset.from_config(
            data,
            path=path,
            split_folders=[epath.Path(scratch), workdir / "splits"],
            skipped_in=epath.Path(scratch),
            list_skipped=False,
        )
        return _read(dataset, stage)


def _read(dataset: Dataset, stage: str) -> list[Example]:
    """Returns a stage's train split. Descriptors that lie beside the data count as its norms."""
    examples = in_split(_READERS[stage](dataset), "train")
    descriptors = dataset_path(dataset.path) / FILE_NAME
    if descriptors.parent.is_dir() and descriptors.exists():
        examples += [
            Example("", d.id, culture=d.cultural_group, norm=d.statement)
            for d in read_descriptors(descriptors)
            if d.split == "train"
        ]
    return examples
