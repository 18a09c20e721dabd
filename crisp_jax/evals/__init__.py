"""Measuring models, and the report that shows the figures. docs/evaluation.md is the manual.

Each benchmark or analysis is one module that `registry` lists. Beside them, `runner` runs them,
`session` and `models` give them models, `held_out` finds their questions, `comparison`, `answers`
and `position` turn scores into `results`, and `report` draws those. Nothing here trains.

The names in `__all__` are public. Each loads on first use, so that reading a config stays fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crisp_jax.evals.report.page import write_report as write_report
    from crisp_jax.evals.runner import evaluate as evaluate

_HOMES = {
    "evaluate": "runner",
    "write_report": "report.page",
    "Session": "session",
    **dict.fromkeys(("Evaluation", "Unavailable", "register"), "registry"),
    **dict.fromkeys(("Item", "compare"), "comparison"),
    **dict.fromkeys(("Result", "Estimate", "Table", "Chart", "Series", "Network"), "results"),
    **dict.fromkeys(("Transcripts", "Transcript", "Turn"), "results"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
