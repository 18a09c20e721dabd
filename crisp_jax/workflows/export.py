"""Copies a model out of its workdir, with its calibration and without checkpoints or logs.

Merging adapters into bfloat16 can round part of a small update away, and the export says how much.
Whoever loads a reward model's adapter in transformers must set the `pad_token_id` of the model's
`config.get_text_config()` to the exported tokenizer's.
"""

import dataclasses
import logging

from etils import epath

from crisp_jax.models.io import adapters
from crisp_jax.models.io.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.models.io.notes import NOTES_FILE
from crisp_jax.models.io.older import save_tokenizer
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Calibration
from crisp_jax.workdir.files import as_path, check_writable, read_json
from crisp_jax.workflows.model_card import write_card
from data_gen.common.errors import InputError, check_choice
from data_gen.common.files import entries_of, files_in

_log = logging.getLogger(__name__)


def export_model(
    model: epath.PathLike, output: epath.PathLike, *, dtype: str = "float32", adapter: bool = False
) -> None:
    """Writes a trained model as a folder that transformers loads, with a model card.

    A scorer also gets its calibration, and crisp_reward.py, a reward function for TRL and verl.

    Args:
        model: the model's folder, such as WORKDIR/policy, or its name on the Hugging Face Hub.
        output: the folder to write, which must be new or empty.
        dtype: the precision of the saved weights, "float32" or "bfloat16".
        adapter: whether to write only a LoRA run's adapter, in float32 and in PEFT's format.
            Otherwise any adapter is merged into the weights.
    """
    check_choice("--dtype", dtype, ("float32", "bfloat16"))
    source, target = ModelFolder(model), as_path(output)
    if source.kind > 2:
        source.require_labels(1, "a classifier to export")
    stored = source.path / CALIBRATION_FILE
    calibration = Calibration.load(stored, source) if stored.exists() else None
    source.check()  # A bad tokenizer would otherwise leave half a folder.

    trained = as_path(model) / adapters.FOLDER
    if adapter and not (trained / adapters.CONFIG_FILE).exists():
        raise InputError(
            f"{model} has no adapter. Train with a lora_rank and all of the model's layers, or "
            "leave out --adapter."
        )
    is_multimodal_base = adapter and _has_vision_tower(source, trained)

    def copy_adapter() -> None:
        target.mkdir(parents=True, exist_ok=True)
        save_tokenizer(source.chat.tokenizer, target)
        for file in (as_path(model) / NOTES_FILE, *reversed(files_in(trained))):
            file.copy(target / file.name)
        if is_multimodal_base:  # Release 0.1.0 stored tensor names for the text model alone.
            adapters.move_into_multimodal(target)

    def check_target() -> None:
        if target.exists() and (not target.is_dir() or entries_of(target)):
            raise InputError(f"{output} already holds files. Give a new or an empty folder.")
        check_writable(target / "config.json")

    on_leader(check_target)
    if adapter:
        on_leader(copy_adapter)
    else:
        loaded = source.load(Runtime.create(dtype=dtype), merged=True)
        source.save(loaded, target, source.notes, dtype=dtype)
        lost = source.files.changes.lost_share(source.files.tensors) if dtype == "bfloat16" else 0
        if lost >= 0.01:
            _log.warning(
                "Rounding to bfloat16 undid %.0f%% of what the adapter learned. Export with "
                "--adapter or --dtype float32 to keep all of it.",
                100 * lost,
            )

    def copy_calibration() -> None:
        if calibration:
            weights = ModelFolder(target).files.fingerprint()  # Rounding to bf16 changes it.
            dataclasses.replace(calibration, weights=weights).save(target / CALIBRATION_FILE)

    on_leader(copy_calibration)
    on_leader(lambda: write_card(source, target, calibration, is_adapter=adapter))


def _has_vision_tower(source: ModelFolder, adapter: epath.Path) -> bool:
    """Returns whether the adapter's base model is multimodal. Raises if it has no base model."""
    base = read_json(adapter / adapters.CONFIG_FILE)["base_model_name_or_path"]
    if base is None:
        raise InputError(
            f"{source.name} was trained on top of another adapter, which PEFT can't stack. Leave "
            "out --adapter."
        )
    return source.config["model_type"] == "gemma3_text" and ModelFolder(base).is_multimodal
