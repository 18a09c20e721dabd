"""The evaluations that exist. Each of ours is the `EVALUATION` of a module listed here.

Every command imports these modules to build its config, so they import JAX, SciPy and other slow
packages only inside functions, and `Session` only for type checking.
"""

import dataclasses
import importlib
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from data_gen.errors import InputError

if TYPE_CHECKING:
    from crisp_jax.evals.results import Result
    from crisp_jax.evals.session import Session

# In the order of the report.
_MODULES = (
    "crisp_jax.evals.pairs",
    "crisp_jax.evals.best_of_n",
    "crisp_jax.evals.triplets",
    "crisp_jax.evals.audit",
    "crisp_jax.evals.normcompass",
    "crisp_jax.evals.norm_match",
    "crisp_jax.evals.overoptimisation",
    "crisp_jax.evals.cultureforest",
    "crisp_jax.evals.culshield",
    "crisp_jax.evals.culturebank.grounded",
    "crisp_jax.evals.culturebank.direct",
    "crisp_jax.evals.culturebank.opinions",
    "crisp_jax.evals.culturebank.nli",
    "crisp_jax.evals.culturebank.second_stage",
    "crisp_jax.evals.conversations",
    "crisp_jax.evals.interaction.town",
    "crisp_jax.evals.interaction.encounters",
    "crisp_jax.evals.agreement",
)
# A name is also a key of config.eval, the start of keys in results.json, and a file's name.
_TAKEN = (
    "names models reward_models checkpoints limit temperature top_p max_tokens resamples "
    "loaded_models rm ngs sft dpo policy calibration version index"
)
_registered: dict[str, "Evaluation"] = {}


class Unavailable(InputError):
    """What an evaluation needs is absent. It is left out, unless it was asked for by name."""


class Untrained(InputError):
    """A model is not trained yet. That is no mistake in a check that comes before training."""


class NothingToTest(Untrained, Unavailable):
    """The config names no model, and the workdir has none of its own."""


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


def register(evaluation: Evaluation) -> None:
    """Adds an evaluation of your own. Call it before the config is made, as in a config's file."""
    name = evaluation.name
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in (*_TAKEN.split(), *_bundled()):
        raise InputError(
            f"An evaluation can't be called {name!r}. Give a name of lower-case letters, digits "
            "and _ that is not yet an evaluation, a stage or a key of config.eval."
        )
    _registered[name] = evaluation


def evaluations() -> dict[str, Evaluation]:
    """Every evaluation, by name."""
    return _bundled() | _registered


def _bundled() -> dict[str, Evaluation]:
    found = [importlib.import_module(module).EVALUATION for module in _MODULES]
    return {evaluation.name: evaluation for evaluation in found}
