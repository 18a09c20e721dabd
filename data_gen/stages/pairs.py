"""Preference pairs, in the layout that TRL and most other trainers read."""

from collections.abc import Iterable, Iterator

from data_gen.common.cultures import culture_heading
from data_gen.records import PreferencePair, ScoredScenario, select_pairs
from data_gen.records.pairs import Balance


def make_pairs(
    scenarios: Iterable[ScoredScenario],
    *,
    max_pairs: int,
    seed: int,
    balance: Balance,
    names_culture: bool,
) -> Iterator[PreferencePair]:
    """Up to `max_pairs` pairs for each question."""
    for scenario in scenarios:
        scores = [response.score for response in scenario.responses]
        opening = culture_heading(scenario.culture) if names_culture else ""
        for better, worse in select_pairs(
            scores, max_pairs=max_pairs, seed=f"{seed}:{scenario.id}", balance=balance
        ):
            yield PreferencePair(
                prompt=opening + scenario.prompt,
                chosen=scenario.responses[better].text,
                rejected=scenario.responses[worse].text,
                culture=scenario.culture,
                split=scenario.split,
            )
