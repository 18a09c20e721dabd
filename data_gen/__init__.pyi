# The public names. Type checkers read this file, and so does __init__.py, to load them lazily.

from .cli import load_config as load_config
from .common.errors import InputError as InputError
from .conversations.config import conversation_config as conversation_config
from .conversations.generation import write_conversations as write_conversations
from .conversations.ratings import collect_ratings as collect_ratings
from .mining.config import mining_config as mining_config
from .mining.pipeline import mine_descriptors as mine_descriptors
from .mining.questions import write_questions as write_questions
from .stages.config import data_config as data_config
from .stages.pipeline import estimate_cost as estimate_cost
from .stages.pipeline import make_dataset as make_dataset
from .stages.review import review_dataset as review_dataset
