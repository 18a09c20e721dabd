"""Encounters: a character who holds hidden norms, and a learner who wants something of them."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from crisp_jax.benchmarks.encounters.options import Options
from crisp_jax.evals.interaction.engine import Ask, Episode, gives_away, numbered, one_line
from data_gen.agents import Agent
from data_gen.common.cultures import culture_name
from data_gen.common.errors import InputError
from data_gen.records import Norm, content_id, read_records
from data_gen.records.schemas import Record, Text

if TYPE_CHECKING:
    from crisp_jax.evals.models.base import Model

DRAFTS = 3  # Of one scene, before it is given up.


class Scene(BaseModel):
    """All that the learner is told before a meeting."""

    setting: Text
    character: Text
    goal: Text

    @property
    def text(self) -> str:
        return f"{self.setting}\nYou meet: {self.character}\nYour goal: {self.goal}"


class Encounter(Scene, Record):
    """A scene with its hidden norms, and maybe an `unseen` scene that turns on the same ones."""

    culture: Annotated[Text, AfterValidator(culture_name)]
    norms: list[Text] = Field(min_length=1, max_length=20)
    norm_ids: list[str] = []
    unseen: Scene | None = None

    @model_validator(mode="after")
    def _check_and_fill_id(self) -> Self:
        if any(scene and gives_away(scene.text, self.norms) for scene in (self, self.unseen)):
            raise ValueError("the scene quotes a norm, which the learner must not see. Reword it")
        if self.norm_ids and len(self.norm_ids) != len(self.norms):
            raise ValueError("norm_ids and norms differ in length. Give one id a norm, or none")
        self.id = self.id or content_id(self.culture, *self.norms, self.text)
        return self

    def norm(self, number: int) -> Norm:
        """The record of a norm, counted from 1."""
        known = self.norm_ids[number - 1] if self.norm_ids else ""
        return Norm(id=known, culture=self.culture, text=self.norms[number - 1])


WRITER = Agent(Path(__file__).with_name("encounter_writer.jinja"), Scene)


def choose_norms(options: Options, seed: int) -> list[list[Norm]]:
    """The norms of each scenario to write, drawn by the seed. None is used twice."""
    by_culture: dict[str, dict[str, Norm]] = collections.defaultdict(dict)
    for norm in read_records(options.norms, Norm):
        by_culture[culture_name(norm.culture)][norm.text] = norm
    size, bundles = options.norms_per_scenario, []
    most = options.scenarios + options.held_out * (options.follows_paper and options.transfer)
    for culture in dict.fromkeys(map(culture_name, options.cultures or sorted(by_culture))):
        norms = sorted(by_culture[culture].values(), key=lambda n: content_id(str(seed), n.id))
        if len(norms) < size:
            enough = ", ".join(sorted(c for c, own in by_culture.items() if len(own) >= size))
            raise InputError(
                f"{options.norms} has {len(norms)} norms of {culture}, and a scenario needs "
                f"{size}. Give your own as eval.encounters.norms, or set "
                f"eval.encounters.cultures to some of: {enough or 'none'}."
            )
        count = min(most, len(norms) // size)
        bundles += [norms[i * size : (i + 1) * size] for i in range(count)]
    return bundles


def hold_out(
    encounters: Sequence[Encounter], options: Options
) -> tuple[list[Encounter], list[Encounter]]:
    """Each culture's first `scenarios`, to be learnt from, and its next `held_out`."""
    met: collections.Counter[str] = collections.Counter()
    played, unseen = [], []
    for encounter in encounters:
        met[encounter.culture] += 1
        if met[encounter.culture] <= options.scenarios:
            played.append(encounter)
        elif options.transfer and met[encounter.culture] <= options.scenarios + options.held_out:
            unseen.append(encounter)
    return played, unseen


def write(writer: "Model", norms: Sequence[Norm], *, transfer: bool) -> Episode[Encounter | None]:
    """An encounter for these norms, or None if no draft could be used."""
    scene = yield from _write_scene(writer, norms, None)
    if scene is None:
        return None
    return Encounter(
        **scene.model_dump(),
        culture=norms[0].culture,
        norms=[norm.text for norm in norms],
        norm_ids=[norm.id for norm in norms],
        unseen=(yield from _write_scene(writer, norms, scene)) if transfer else None,
    )


def _write_scene(
    writer: "Model", norms: Sequence[Norm], unlike: Scene | None
) -> Episode[Scene | None]:
    texts = [norm.text for norm in norms]
    values = {
        "culture": norms[0].culture,
        "norms": numbered(texts),
        "unlike": unlike.text if unlike else "",
    }
    for sample in range(DRAFTS):
        if draft := (yield Ask(writer, WRITER, values, sample)):
            scene = Scene(**{key: one_line(text) for key, text in draft})
            if not gives_away(scene.text, texts) and not (
                unlike and scene.setting == unlike.setting
            ):
                return scene
    return None
