"""The evaluations of CultureBank (Shi et al., 2024). docs/culturebank.md gives each protocol."""

from pathlib import Path

from data_gen.agents import Agent


def template(name: str) -> Agent[str]:
    """The prompt NAME.jinja of this package."""
    return Agent(Path(__file__).with_name(f"{name}.jinja"), str)
