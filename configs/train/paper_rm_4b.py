"""CRISP-RM-4B, as the paper trains it."""

from ml_collections import ConfigDict

from crisp_configs.paper import protocol_config


def get_config() -> ConfigDict:
    return protocol_config(("rm", "calibrate", "eval"))
