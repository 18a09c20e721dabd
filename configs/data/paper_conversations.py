"""The situations, styles and relationships of Havaldar et al., for `crisp-data conversations`."""

from ml_collections import ConfigDict

from data_gen import conversation_config
from data_gen.conversations.config import PAPER_RELATIONSHIPS, PAPER_SITUATIONS


def get_config() -> ConfigDict:
    config = conversation_config()
    config.update(situations=PAPER_SITUATIONS, relationships=PAPER_RELATIONSHIPS)
    return config
