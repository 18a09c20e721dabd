"""The named ml-collections configs of both programs, and the code that loads and overrides them.

`crisp` reads the files in `train/`, and `crisp-data` those in `data/`. Each defines `get_config()`.
"""

from crisp_configs.loading import config_names, load_config, split_overrides
from crisp_configs.presets import use_preset
from data_gen.common.settings import differences

__all__ = ["config_names", "differences", "load_config", "split_overrides", "use_preset"]
