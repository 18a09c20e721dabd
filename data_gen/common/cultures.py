"""One name for each culture, however a source spells it."""

import collections
import functools
import re
import unicodedata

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
    name = unicodedata.normalize("NFKC", spelling).lower().replace("’", "'").replace(".", "")
    name = " ".join(re.sub(r"[_-]", " ", name).split())
    name = re.sub(r"^(.{1,99}), ?(north|south|the|.{1,99} of)$", r"\2 \1", name)
    name = name.removeprefix("the ")
    return _NAMES.get(name) or re.sub(
        r"[\w']+", lambda word: word[0] if word[0] in _SMALL_WORDS else word[0].capitalize(), name
    )


@functools.lru_cache(maxsize=1024)
def culture_key(spelling: str) -> str:
    """For matching: "Japanese", "日本" and "Japan" have one key. Records keep `culture_name`."""
    name = culture_name(spelling)
    return (_countries() | _MORE_DEMONYMS).get(name, name)


@functools.cache
def _countries() -> dict[str, str]:
    """Countries by demonym and native name. Of those that share one, it is the most populous."""
    from countryinfo import CountryInfo

    found = collections.defaultdict(set)
    countries = CountryInfo.all().values()
    for country in countries:
        for other in f"{country.get('demonym') or ''},{country.get('nativeName') or ''}".split(","):
            found[culture_name(other)].add((country.get("population") or 0, country["name"]))
    names = {culture_name(country["name"]) for country in countries}
    return {
        other: culture_name(max(own)[1])
        for other, own in found.items()
        if other not in {"", *names}
    }


def culture_heading(culture: str) -> str:
    """What comes before a scenario, for a model that is told the culture."""
    return f"Culture: {culture}\n\n"
