"""CultureBank's recipe, for `crisp-data mine` and `questions`. Set `data.path` and `llm.model`."""

from ml_collections import ConfigDict

from data_gen import mining_config


def get_config() -> ConfigDict:
    return mining_config()
