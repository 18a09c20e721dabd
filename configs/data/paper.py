"""The default recipe at the paper's sizes, with ten responders. `paper_data` has its agents too.

Set `data.path` to a folder with your copies of NormAd, CulturalBench and FORK, and give each
`llm.roles.responder_N` its own model.
"""

from ml_collections import ConfigDict

from data_gen import data_config


def get_config() -> ConfigDict:
    config = data_config(responders=10)
    config.llm.concurrency = 64
    return config
