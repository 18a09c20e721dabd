"""The config's typed blocks, each with its defaults and its checks.

A field's comment is its entry in docs/config.md. `workflows.settings` joins the blocks into the
ml-collections config that users see.
"""

import lazy_loader

# Config files of the first release import this name from here.
__getattr__, _, _ = lazy_loader.attach("crisp_jax.workflows", [], {"settings": ["default_config"]})
