# The public names. Type checkers read this file, and so does __init__.py, to load them lazily.

import crisp_configs
import data_gen.common.errors
import data_gen.common.outages

from .data.culture import with_culture as with_culture
from .data.examples import Example as Example
from .data.examples import from_rows as from_rows
from .models.model import Model as Model
from .models.model import load_model as load_model
from .objectives.advantages import group_advantages as group_advantages
from .objectives.cross_entropy import classification_loss as classification_loss
from .objectives.cross_entropy import sft_loss as sft_loss
from .objectives.grpo import GrpoOptions as GrpoOptions
from .objectives.grpo import grpo_loss as grpo_loss
from .objectives.microbatch import Microbatch as Microbatch
from .objectives.preferences import bradley_terry_loss as bradley_terry_loss
from .objectives.preferences import dpo_loss as dpo_loss
from .objectives.trimming import trim_rollout as trim_rollout
from .parallel.hosts import Preempted as Preempted
from .parallel.hosts import start_hosts as start_hosts
from .parallel.mesh import make_mesh as make_mesh
from .rewards.calibration import Calibration as Calibration
from .rewards.functions import RewardFunction as RewardFunction
from .rewards.grounding import grounding_prompt as grounding_prompt
from .rewards.grounding import grounding_reply as grounding_reply
from .rewards.scorer import Scorer as Scorer
from .rewards.scorer import Scores as Scores
from .sampling.batch import PromptBatch as PromptBatch
from .sampling.environment import Environment as Environment
from .sampling.environment import Episode as Episode
from .sampling.environment import Reaction as Reaction
from .sampling.format import Format as Format
from .sampling.format import Output as Output
from .sampling.generator import Generator as Generator
from .sampling.open_environment import OpenEnvironment as OpenEnvironment
from .sampling.rollout import EncodedPrompt as EncodedPrompt
from .sampling.rollout import Rollout as Rollout
from .sampling.rollout import SamplingParams as SamplingParams
from .sampling.sampler import Sampler as Sampler
from .statistics.metrics import Mean as Mean
from .statistics.metrics import Metrics as Metrics
from .training.groups import BatchShape as BatchShape
from .training.groups import Group as Group
from .training.packed_batch import PackedBatch as PackedBatch
from .training.teacher import Teacher as Teacher
from .training.trainer import Trainer as Trainer
from .workdir.metrics import read_metrics as read_metrics
from .workflows.evaluation import evaluate as evaluate
from .workflows.export import export_model as export_model
from .workflows.inference import generate_file as generate_file
from .workflows.inference import score_file as score_file
from .workflows.pipeline import calibrate_reward_model as calibrate_reward_model
from .workflows.pipeline import run_pipeline as run_pipeline
from .workflows.pipeline import train_dpo as train_dpo
from .workflows.pipeline import train_grpo as train_grpo
from .workflows.pipeline import train_ngs as train_ngs
from .workflows.pipeline import train_reward_model as train_reward_model
from .workflows.pipeline import train_sft as train_sft
from .workflows.planning.plan import Plan as Plan
from .workflows.planning.plan import plan_run as plan_run
from .workflows.reports import write_report as write_report
from .workflows.settings import default_config as default_config
from .workflows.sweep import run_sweep as run_sweep

__version__: str
load_config = crisp_configs.load_config
InputError = data_gen.common.errors.InputError
Outage = data_gen.common.outages.Outage
