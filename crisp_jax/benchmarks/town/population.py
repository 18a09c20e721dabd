"""Residents, drawn from population marginals, with homes, jobs and relationships."""

import dataclasses
import itertools
import random
import string

from crisp_jax.benchmarks.town.marginals import REQUIRED, Marginals
from crisp_jax.benchmarks.town.places import Town, find

# A name is drawn apart from everything else, so it says nothing about its bearer.
_NAMES = (
    "Adi Alex Amal Ari Ash Aya Bo Cam Chris Dani Dara Eli Fen Ira Jan Jo Jules Jun Kai Kim "
    "Lee Lin Lou Mika Min Nico Noa Nur Pat Rae Remi Ren Robin Sam Sasha Sol Tai Toni Val Yuri"
)


@dataclasses.dataclass(frozen=True)
class Resident:
    """One person. `knows` maps a name to what that person is to this one."""

    name: str
    culture: str
    occupation: str
    traits: dict[str, str]
    home: str
    work: str | None
    knows: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def introduction(self) -> str:
        """What others can tell about this person."""
        return f"{self.name} ({self.occupation}, background: {self.culture})"

    @property
    def profile(self) -> str:
        """What this person knows about themselves."""
        facts = self.traits | {"home": self.home, "workplace": self.work or "none in town"}
        facts["knows"] = ", ".join(f"{name} ({tie})" for name, tie in self.knows.items())
        listed = "; ".join(f"{key.replace('_', ' ')}: {value}" for key, value in facts.items())
        return f"{self.introduction}; {listed}."


def sample_residents(
    town: Town, marginals: Marginals, count: int, seed: int, *, mixed: bool = False
) -> list[Resident]:
    """Draws households until there are `count` people. One shares a culture, unless `mixed`."""
    rng = random.Random(f"residents {seed}")
    names = [f"{name} {initial}." for name in _NAMES.split() for initial in string.ascii_uppercase]
    names = rng.sample(names, count)
    homes = [name for name, place in town.places.items() if place.home]
    traits = [attribute for attribute in marginals.weights if attribute not in REQUIRED]

    def person(culture: str, home: str) -> Resident:
        job = marginals.draw("occupation", rng)
        employers = [name for name, place in town.places.items() if find(job, place.jobs)]
        own = {attribute: marginals.draw(attribute, rng) for attribute in traits}
        work = rng.choice(employers) if employers else None
        return Resident(names.pop(), culture, job, own, home, work)

    residents: list[Resident] = []
    while names:
        culture, home = marginals.draw("culture", rng), rng.choice(homes)
        size = min(int(marginals.draw("household_size", rng)), len(names))
        cultures = [marginals.draw("culture", rng) if mixed else culture for _ in range(size)]
        household = [person(own, home) for own in cultures]
        for pair in itertools.combinations(household, 2):
            _introduce(*pair, "housemate")
        residents += household
    for place in town.places:
        for pair in itertools.pairwise(r for r in residents if r.work == place):
            _introduce(*pair, "colleague")
    for pair in itertools.pairwise(rng.sample(residents, count)):
        _introduce(*pair, "friend")
    return residents


def whereabouts(town: Town, resident: Resident, hour: int, day: str) -> str:
    """Where somebody is: at work from 9 to 17 but for lunch, and otherwise at home or out."""
    if resident.work and 9 <= hour < 17 and hour != 12:
        return resident.work
    rng = random.Random(f"{day} {resident.name} {hour}")
    public = [name for name, place in town.places.items() if not place.home]
    return rng.choice(public) if public and 8 <= hour < 22 and rng.random() < 0.7 else resident.home


def _introduce(first: Resident, second: Resident, tie: str) -> None:
    first.knows.setdefault(second.name, tie)
    second.knows.setdefault(first.name, tie)
