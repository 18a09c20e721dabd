"""The model that a recipe starts from."""

from collections.abc import Iterable

from crisp_jax.config.training import ScorerConfig, TrainerConfig
from crisp_jax.models.decoder import Tuning
from crisp_jax.models.families import cut_config
from crisp_jax.models.io.first_release import read_otherwise
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model, load_model
from crisp_jax.training.context import RunContext
from data_gen.common.errors import InputError


def tuning_of(config: TrainerConfig) -> Tuning:
    """Returns the part of a model that this block of the config trains."""
    return Tuning(
        train_layers=config.train_layers,
        lora_rank=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_experts=config.lora_experts,
        layers=config.layers if isinstance(config, ScorerConfig) else 0,
    )


def check_start(config: TrainerConfig, run: RunContext, model: str) -> None:
    """Refuses a cut or a balancing loss that the start of this `model` can't take."""
    if layers := tuning_of(config).layers:
        start = run.start_of(model)
        cut_config(start.config, layers, start.name)
    if config.balance_weight and (start := run.start_of(model)).arch.experts is None:
        raise InputError(f"{start.name} has no experts to balance. Leave balance_weight at 0.")


def load_for_training(
    start: ModelFolder, config: TrainerConfig, run: RunContext, *, labels: int = 0
) -> Model:
    """Returns the starting weights on the run's mesh, with a head of that many `labels`."""
    tuning = tuning_of(config)
    return load_model(
        start,
        labels=labels,
        lora_rank=tuning.lora_rank,
        lora_alpha=tuning.lora_alpha,
        lora_experts=tuning.lora_experts,
        train_layers=tuning.train_layers,
        keep_layers=tuning.layers,
        seed=run.shared.seed,
        runtime=run.runtime,
    )


def describe(start: ModelFolder, config: TrainerConfig) -> str:
    """Returns a phrase for the log that says what part of the model is trained."""
    tuning, layers, part, name = tuning_of(config), start.arch.layers, "all", start.name
    if 0 < tuning.layers < layers:
        layers, name = tuning.layers, f"{name}, cut to {tuning.layers} layers"
    if 0 < tuning.train_layers < layers:
        part = f"the top {tuning.train_layers} of the {layers} layers"
    return f"{'LoRA adapters on ' if tuning.lora_rank else ''}{part} of {name}"


def changed_reading(models: Iterable[ModelFolder], cut_count: int) -> list[str]:
    """Returns a sentence for each way in which a stage's ids differ from release 0.1's."""
    cuts = ["A cut keeps the culture, the norm and the system turn."] if cut_count else []
    return cuts + [sentence for model in models for sentence in read_otherwise(model)]
