"""The settings of `crisp-data conversations` and `crisp-data ratings`."""

from typing import Annotated

from ml_collections import ConfigDict
from pydantic import BaseModel, Field

from data_gen.llm import llm_config
from data_gen.records.schemas import Text

ROLES = ("scene_writer", "turn_writer")
# Each situation, then the style of its first response and that of its fifth.
SITUATIONS = (
    ("offering and accepting food", "insistent", "yielding"),
    ("discussing a personal accomplishment", "proud", "self-effacing"),
    ("giving critical feedback", "direct", "indirect"),
    ("making a request", "formally polite", "blunt"),
    ("receiving help", "grateful", "taking it as expected"),
    ("being asked about a personal difficulty", "self-disclosing", "private"),
)
# Who opens the conversation, and who responds.
RELATIONSHIPS = (
    "parent and adult child",
    "grandparent and grandchild",
    "siblings",
    "manager and employee",
    "employee and manager",
    "colleagues",
    "friends",
    "neighbours",
)
PAPER_SITUATIONS = (
    ("delivering bad news", "direct", "indirect"),
    ("giving critical feedback", "polite", "rude"),
    ("offering and accepting food or gifts", "insistent", "yielding"),
    ("asking for a favour", "grateful", "expecting"),
    ("discussing personal failures and successes", "proud", "ashamed"),
    ("discussing a sensitive topic", "self-disclosing", "secretive"),
)
PAPER_RELATIONSHIPS = (
    *("employee and boss", "coworkers", "neighbours", "friends", "strangers"),
    *("parent and child", "grandparent and grandchild", "spouses"),
)


class Data(BaseModel):
    """The sheets that raters filled in: one file, or a folder of them."""

    path: str = ""


class ConversationSettings(BaseModel):
    """All of a config but its `llm` block."""

    data: Data = Data()
    situations: Annotated[tuple[tuple[Text, Text, Text], ...], Field(min_length=1)] = SITUATIONS
    relationships: Annotated[tuple[Text, ...], Field(min_length=1)] = RELATIONSHIPS


def conversation_config() -> ConfigDict:
    """The config that config files start from."""
    config = ConfigDict(ConversationSettings().model_dump())
    config.llm = llm_config(ROLES)
    return config.lock()
