# The public names. Type checkers read this file, and so does __init__.py, to load them lazily.

from .comparison import Item as Item
from .comparison import compare as compare
from .registry import Evaluation as Evaluation
from .registry import Unavailable as Unavailable
from .registry import register as register
from .report.page import write_report as write_report
from .results import Chart as Chart
from .results import Estimate as Estimate
from .results import Network as Network
from .results import Result as Result
from .results import Series as Series
from .results import Table as Table
from .results import Transcript as Transcript
from .results import Transcripts as Transcripts
from .results import Turn as Turn
from .runner import evaluate as evaluate
from .session import Session as Session
