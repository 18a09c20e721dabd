"""Writes a model's folder: weights and adapters, then configs, tokenizer and crisp.json."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from crisp_jax.models.chat import Chat
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.families import class_name, cut_config, with_defaults
from crisp_jax.models.families.keys import TOKEN_RULES, unimplemented_keys
from crisp_jax.models.io import adapters
from crisp_jax.models.io.generation import GENERATION_FILE, Generation
from crisp_jax.models.io.notes import write_notes
from crisp_jax.models.io.older import config_for_both, save_tokenizer
from crisp_jax.models.io.weights import save_adapter, save_kept_adapters, save_weights
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.workdir.files import write_json

_LABEL_NAMES = {1: ["score"], 2: ["ungrounded", "grounded"]}
# These describe the source's own head, precision or code, and so are not copied.
_SOURCE_KEYS = {"torch_dtype", "id2label", "label2id", "num_labels", "auto_map", "problem_type"}


def write_tensors(
    folder: epath.Path,
    model: Decoder,
    *,
    dtype: str,
    source_layers: int,
    fuses_experts: bool,
    adapter_base: str | None,
    is_multimodal: bool,
) -> None:
    """Writes the merged weights, and any LoRA adapters in subfolders. Every host must call it.

    It first removes config.json, so that the folder counts as incomplete until that is rewritten.

    Args:
        folder: where to write.
        model: the model to save.
        dtype: the type of the saved weights.
        source_layers: the number of layers of the model that it was loaded from. A model that has
            fewer gets no trained adapter's folder, since that would not fit the source.
        fuses_experts: whether its family stores all of a layer's experts in two tensors.
        adapter_base: the base model that the trained adapter's config names.
        is_multimodal: whether the source has a vision tower, which changes the adapter's names.
    """

    def clear() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").unlink(missing_ok=True)

    on_leader(clear)
    save_weights(model, folder, dtype=dtype, fuses_experts=fuses_experts)
    save_kept_adapters(model, folder / adapters.KEPT_FOLDER)
    if model.has_adapters and model.arch.layers == source_layers:
        save_adapter(model, folder / adapters.FOLDER, adapter_base)
        if is_multimodal:
            on_leader(lambda: adapters.move_into_multimodal(folder / adapters.FOLDER))


def write_generation_config(
    folder: epath.Path,
    generation: Generation,
    *,
    source_config: Mapping[str, Any],
    end_ids: Sequence[int],
    suppressed_ids: Sequence[int],
) -> None:
    """Writes a language model's generation_config.json, with every token that ends a turn."""
    ignored = _ignored_keys(source_config)
    settings = {key: value for key, value in generation.settings.items() if key not in ignored}
    if suppressed_ids:
        settings["suppress_tokens"] = list(suppressed_ids)
    write_json(folder / GENERATION_FILE, settings | {"eos_token_id": list(end_ids)})


def write_description(
    folder: epath.Path,
    model: Decoder,
    *,
    source_config: Mapping[str, Any],
    chat: Chat,
    notes: Mapping[str, Any],
    dtype: str,
    source_pad_id: int | None,
) -> None:
    """Writes the tokenizer, crisp.json and, last of all, config.json.

    Args:
        folder: where the model's weights have been saved.
        model: the model, whose head and number of layers may differ from its source's.
        source_config: the config.json of the model that it was loaded from.
        chat: the source's tokenizer and chat template.
        notes: the contents of crisp.json.
        dtype: the type of the saved weights.
        source_pad_id: the source's padding token, if the source is a classifier.
    """
    labels = 0 if model.score is None else model.score.weight.shape[0]
    ignored, layers = _ignored_keys(source_config), model.arch.layers
    config = {k: v for k, v in source_config.items() if k not in _SOURCE_KEYS | ignored}
    architecture = class_name(config["model_type"], is_classifier=bool(labels))
    config = cut_config(config, layers) | {"architectures": [architecture], "dtype": dtype}
    tokenizer = copy.deepcopy(chat.tokenizer)
    if labels:
        names = _LABEL_NAMES.get(labels) or [*_LABEL_NAMES[1], *notes["heads"]]
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: i for i, name in enumerate(names)}
        config["use_cache"] = False  # transformers can't make one for recurrent layers alone.
        pad_id = _classifier_pad_id(chat, source_pad_id, model.arch.vocab_size)
        config["pad_token_id"] = tokenizer.pad_token_id = pad_id
    save_tokenizer(tokenizer, folder)
    write_notes(folder, notes)
    write_json(folder / "config.json", config_for_both(config, ignored))


def _ignored_keys(config: Mapping[str, Any]) -> set[str]:
    """Returns the keys that had no effect in training. Saved, they would change the model."""
    return {*TOKEN_RULES, *unimplemented_keys(config, with_defaults(config))}


def _classifier_pad_id(chat: Chat, source_pad_id: int | None, vocab_size: int) -> int:
    """Returns a padding token under which transformers scores the same token that we do.

    transformers scores the last token that isn't padding. So a classifier keeps its own padding
    token, and a former language model gets one that is not the last token of an exchange.
    """
    if source_pad_id is not None and 0 <= source_pad_id < vocab_size:
        return source_pad_id
    candidates = [chat.tokenizer.pad_token_id, *sorted(chat.control_ids)]
    unusable = None, *chat.reply_suffix[-1:]
    return next(i for i in candidates if i not in unusable and i < vocab_size)
