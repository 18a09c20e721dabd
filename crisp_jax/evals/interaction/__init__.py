"""What the benchmarks of many turns share.

`town` and `encounters` each declare only their options, and load the rest when they are run.
"""

import importlib
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

Player = Annotated[str, Field(min_length=1)]  # A model's name, as in `eval.models`.


def deferred(module: str, function: str) -> Callable[..., Any]:
    """A module's function, imported when it is called. Every command reads the options."""
    return lambda *arguments: getattr(importlib.import_module(module), function)(*arguments)
