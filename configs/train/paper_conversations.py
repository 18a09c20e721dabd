"""Culturally-Aware Conversations beside the published figures, for `crisp eval`.

Set `eval.models`, and `eval.conversations.path` to the workdir that `crisp-data conversations` made
with the config of this name.
"""

from ml_collections import ConfigDict

from crisp_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.stages = ("eval",)
    config.eval.update(names=("conversations",), temperature=1.0)
    config.eval.conversations.protocol = "paper"
    return config
