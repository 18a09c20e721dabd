"""From cultural norms to training data, by API-backed agents. Never imports JAX.

    config = data_gen.load_config("default", ["data.path=norms.xlsx", "llm.model=NAME"])
    data_gen.make_dataset(config, "runs/data")

The names in `__all__`, here and in `data_gen.records`, are the public API. Each loads on first
use, so this import is quick. `stages`, `mining` and `conversations` each hold one recipe, and all
three are built on `records`, `llm` and `agents`.
"""

import importlib
from typing import Any

_HOMES = {
    "InputError": "errors",
    "load_config": "config",
    "data_config": "config",
    "make_dataset": "stages.pipeline",
    "estimate_cost": "stages.pipeline",
    "mining_config": "mining.config",
    "mine_descriptors": "mining.pipeline",
    "write_questions": "mining.questions",
    "conversation_config": "conversations.config",
    "write_conversations": "conversations.generation",
    "collect_ratings": "conversations.ratings",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
