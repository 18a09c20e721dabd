# The public names. Type checkers read this file, and so does __init__.py, to load them lazily.

import crisp_configs
import data_gen.errors

from .config import default_config as default_config
from .data.examples import Example as Example
from .evals import evaluate as evaluate
from .evals import write_report as write_report
from .export import export_model as export_model
from .inference import generate_file as generate_file
from .inference import score_file as score_file
from .metrics import read_metrics as read_metrics
from .parallel.hosts import Preempted as Preempted
from .parallel.hosts import start_hosts as start_hosts
from .pipeline import run_pipeline as run_pipeline
from .planning.plan import Plan as Plan
from .planning.plan import plan_run as plan_run
from .rewards.grounding import grounding_prompt as grounding_prompt
from .rewards.scorer import Scorer as Scorer
from .sampling.format import Output as Output
from .sampling.generator import Generator as Generator
from .sweep import run_sweep as run_sweep
from .training.bradley_terry import train_reward_model as train_reward_model
from .training.calibrate import calibrate_reward_model as calibrate_reward_model
from .training.dpo import train_dpo as train_dpo
from .training.grpo.text import RewardFunction as RewardFunction
from .training.grpo.trainer import train_grpo as train_grpo
from .training.ngs import train_ngs as train_ngs
from .training.sft import train_sft as train_sft

__version__: str
load_config = crisp_configs.load_config
InputError = data_gen.errors.InputError
