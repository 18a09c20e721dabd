"""Measuring models, and the report that shows the figures. docs/evaluation.md is the manual.

Each benchmark or analysis is one module that `registry` lists. Beside them, `runner` runs them,
`session` and `models` give them models, `held_out` finds their questions, `comparison`, `answers`
and `position` turn scores into `results`, and `report` draws those. Nothing here trains.

The names in `__all__` are public. Each loads on first use, so that reading a config stays fast.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
