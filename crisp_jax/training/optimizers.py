"""The optimisers and learning-rate schedules that a config can name.

A schedule spans the epochs or GRPO's budget, or `steps` if that is longer.
"""

import functools
import math
import re

import optax
from optax.contrib import MuonDimensionNumbers

from crisp_jax.config.training import TrainerConfig
from crisp_jax.models.decoder import Weights
from crisp_jax.models.model import Model
from crisp_jax.training.trainer import Trainer

# Muon's updates are scaled to the size that AdamW's usually have (Liu et al., 2025), so that one
# learning rate and one weight decay suit both.
_ADAMW_UPDATE_RMS = 0.2
_NO_MATRIX = re.compile(r"((norm(_\d)?|conv1d)\.weight|bias|alpha_[pn]|A_log|scale)$")


def make_trainer(model: Model, config: TrainerConfig) -> Trainer:
    """Returns a trainer whose `update_scale` is its learning rate."""
    optimizer = _optimizer(config.optimizer, config.b1, config.b2, config.weight_decay)
    trainer = Trainer(
        model, optimizer, max_grad_norm=config.max_grad_norm, balance_weight=config.balance_weight
    )
    trainer.update_scale = config.learning_rate
    return trainer


def learning_rate(step: int, steps: int, config: TrainerConfig) -> float:
    """Returns the rate after `step` of `steps`: a linear warm-up from above 0, then the decay."""
    warmup = math.ceil(round(config.warmup_share * steps, 6))
    if step < warmup:
        return config.learning_rate * (step + 1) / (warmup + 1)
    progress = min((step - warmup) / max(steps - warmup - 1, 1), 1)
    remaining = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1,
    }[config.schedule]
    return config.learning_rate * (config.final_share + (1 - config.final_share) * remaining)


@functools.cache  # A program is compiled for each optimiser, so a sweep's trials share theirs.
def _optimizer(
    name: str, b1: float, b2: float, weight_decay: float
) -> optax.GradientTransformation:
    if name == "adamw":
        return optax.adamw(1.0, b1, b2, weight_decay=weight_decay, mask=_matrices)
    muon = optax.contrib.muon(
        1.0,
        beta=b1,
        adam_b1=b1,
        adam_b2=b2,
        muon_weight_dimension_numbers=_layer_matrices,
        consistent_rms=_ADAMW_UPDATE_RMS,
    )
    # Optax's Muon has no mask for the decay of the weights that it leaves to Adam.
    return optax.chain(muon, optax.add_decayed_weights(-weight_decay, _matrices))


def _matrices(params: Weights) -> dict[str, bool]:
    return {name: not _NO_MATRIX.search(name) for name in params}


def _layer_matrices(params: Weights) -> dict[str, MuonDimensionNumbers | None]:
    """Muon takes each layer's matrices and adapters. Embeddings, heads and norms go to Adam."""
    each_matrix = MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return {
        name: each_matrix if is_matrix and name.startswith("stacks.") else None
        for name, is_matrix in _matrices(params).items()
    }
