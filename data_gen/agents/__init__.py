"""CRISP's agents. Each is a prompt template and a reply type, in two files of the same name.

    verdict = await JUDGE(client, culture=..., norm=..., scenario=..., question=..., response=...)
    verdict.score

An agent can use only the values that it is called with, and that is how the norm is kept from
those that must not see it.
"""

from data_gen.agents.base import Agent
from data_gen.agents.judge import JUDGE
from data_gen.agents.norm_match import NORM_MATCH, NormMatch

__all__ = ["JUDGE", "NORM_MATCH", "Agent", "NormMatch"]
