"""How a benchmark or an analysis is declared."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

if TYPE_CHECKING:
    from crisp_jax.evals.results import Result
    from crisp_jax.evals.session import Session


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One benchmark or analysis.

    Attributes:
        name: its name on the command line, its block in `config.eval` and its keys' prefix.
        summary: one line for `crisp eval --list`.
        prepare: reads and checks its inputs, and raises `Unavailable` or `InputError`. It is
            also tried before training, up to the first model that is not trained yet. So it does
            no long work, and asks for the models under test last.
        run: measures, given what `prepare` returned.
        options: a pydantic model with a default for each field, which becomes its config block.
        roles: the roles that it adds to `config.llm.roles`, each with its own defaults.
        automatic: whether it runs without being named.
    """

    name: str
    summary: str
    prepare: Callable[["Session"], Any]
    run: Callable[["Session", Any], "Result"]
    options: type[BaseModel] | None = None
    roles: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    automatic: bool = True
