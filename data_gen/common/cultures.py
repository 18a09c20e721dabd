"""One name for each culture, however a source spells it."""

import collections
import functools
import re
import unicodedata
from collections.abc import Mapping

from data_gen.common.similarity import without_vowel_marks

_OTHER_NAMES = {
    "China": ["prc", "people's republic of china", "mainland china"],
    "Côte d'Ivoire": ["cote d'ivoire", "côte d'ivoire", "ivory coast"],
    "Czechia": ["czech republic"],
    "Hong Kong": ["hongkong", "hong kong sar"],
    "Iran": ["islamic republic of iran"],
    "Myanmar": ["burma"],
    "North Korea": ["dprk", "democratic people's republic of korea"],
    "Russia": ["russian federation"],
    "South Korea": ["korea", "republic of korea", "southkorea"],
    "Türkiye": ["turkey", "turkiye"],
    "United Arab Emirates": ["uae"],
    "United Kingdom": ["uk", "britain", "great britain"],
    "United States": ["us", "usa", "america", "united states of america"],
    "Vietnam": ["viet nam"],
}
_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in others}
_MORE_DEMONYMS = {
    "Argentine": "Argentina",
    "Argentinian": "Argentina",
    "Korean": "South Korea",
    "Saudi": "Saudi Arabia",
}
_SMALL_WORDS = {"and", "of", "the", "in"}


@functools.lru_cache(maxsize=1024)
def culture_name(spelling: str) -> str:
    """The name we use: "south_korea" and "Korea, South" are both "South Korea".

    A name that is not a country's changes only in letter case and punctuation.
    """
    name = without_vowel_marks(unicodedata.normalize("NFKC", spelling))
    name = name.lower().replace("’", "'").replace(".", "")
    name = " ".join(re.sub(r"[_-]", " ", name).split())
    name = re.sub(r"^(.{1,99}), ?(north|south|the|.{1,99} of)$", r"\2 \1", name)
    name = name.removeprefix("the ")
    return _NAMES.get(name) or re.sub(
        r"[\w']+", lambda word: word[0] if word[0] in _SMALL_WORDS else word[0].capitalize(), name
    )


@functools.lru_cache(maxsize=1024)
def culture_key(spelling: str) -> str:
    """For matching: "Japanese", "日本" and "Japan" have one key."""
    name = culture_name(spelling)
    return _MORE_DEMONYMS.get(name) or _countries().get(name, name)


class Spellings:
    """Gives each culture the first of its names that it is called with.

    An alias renames one. An alias of a name to itself keeps it apart from its country.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = {culture_name(other): name for other, name in aliases.items()}
        self._first = {self._key(name): name for name in aliases.values()}

    def __call__(self, spelling: str) -> str:
        name = self._aliases.get(culture_name(spelling), spelling.strip())
        return self._first.setdefault(self._key(name), name)

    def _key(self, name: str) -> str:
        plain = culture_name(name)
        return (
            f"={plain}"
            if culture_name(self._aliases.get(plain, "")) == plain
            else culture_key(name)
        )


@functools.cache
def _countries() -> dict[str, str]:
    """Countries by demonym, native name and translation. A shared one needs a clear owner."""
    from countryinfo import CountryInfo

    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    countries = CountryInfo.all().values()
    for country in countries:
        others = f"{country.get('demonym') or ''},{country.get('nativeName') or ''}".split(",")
        others += [name for name in country.get("altSpellings") or () if not name.isupper()]
        for other in filter(None, [*others, *(country.get("translations") or {}).values()]):
            found[culture_name(other)][culture_name(country["name"])] = (
                country.get("population") or 0
            )
    names = {culture_name(country["name"]) for country in countries}
    return {
        other: max(people, key=people.__getitem__)
        for other, people in found.items()
        if other not in {"", *names} and max(people.values()) >= 0.95 * sum(people.values())
    }


def culture_heading(culture: str) -> str:
    """What comes before a scenario, for a model that is told the culture."""
    return f"Culture: {culture}\n\n"
