"""One name for each culture, however a source spells it."""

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
