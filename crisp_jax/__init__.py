"""CRISP in JAX: reward model, calibration, Norm Grounding Supervisor and GRPO.

The names in `__all__` are the public API, which docs/api.md describes. Each loads on first use,
so this import is quick. docs/architecture.md shows the packages.
"""

import lazy_loader

from crisp_configs import load_config
from data_gen.common.errors import InputError

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["InputError", "load_config"]
