# The public names. Type checkers read this file, and so does __init__.py, to load them lazily.

import crisp_jax.workflows.registry

from .comparison import Item as Item
from .comparison import compare as compare
from .errors import Unavailable as Unavailable
from .evaluation import Evaluation as Evaluation
from .results import Chart as Chart
from .results import Estimate as Estimate
from .results import Network as Network
from .results import Result as Result
from .results import Series as Series
from .results import Table as Table
from .results import Transcript as Transcript
from .results import Transcripts as Transcripts
from .results import Turn as Turn
from .session import Session as Session

evaluate = crisp_jax.evaluate
register = crisp_jax.workflows.registry.register
write_report = crisp_jax.write_report
