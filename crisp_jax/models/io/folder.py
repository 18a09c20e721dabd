"""A model's folder. Ours are transformers folders, with a crisp.json beside the weights."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from crisp_jax.models.chat import Chat
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.families import cut_config, has_trait, read_architecture, with_defaults
from crisp_jax.models.families.keys import is_inert, unimplemented_keys
from crisp_jax.models.io.adapters import Adapter
from crisp_jax.models.io.generation import GENERATION_FILE, Generation
from crisp_jax.models.io.layouts import is_multimodal, text_config
from crisp_jax.models.io.notes import (
    read_notes,
    trained_by_first_release,
    trained_by_us,
    trained_length,
)
from crisp_jax.models.io.saving import write_description, write_generation_config, write_tensors
from crisp_jax.models.io.sources import (
    description_folder,
    locate,
    wants_hub_weights,
    weights_folder,
)
from crisp_jax.models.io.tokenizer import check_vocabulary, load_tokenizer, tokenizer_hashes
from crisp_jax.models.io.weights import (
    WeightFiles,
    load_weights,
)
from crisp_jax.models.templates import template_for, with_fixed_date
from crisp_jax.parallel.hosts import on_leader
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.workdir.files import read_json
from data_gen.common.errors import InputError

CALIBRATION_FILE = "calibration.json"
_log = logging.getLogger(__name__)


class ModelFolder:
    """A checkpoint's config, tokenizer and weights. The weights are fetched only when needed.

    Args:
        name: a folder, a `gs://` path or a hub name. It may hold just a PEFT adapter.
        chat_template: "plain", "chatml" or a Jinja file, in place of the model's own template.
            Models that are saved from this one keep it.

    Attributes:
        config: the contents of config.json; of a multimodal model, only the text model's part.
        arch: the architecture that the config describes.
        notes: the contents of crisp.json, which says how the model was prompted in training.
    """

    def __init__(self, name: epath.PathLike, chat_template: str = "") -> None:
        self.name, self._chat_template = str(name), chat_template
        self.path = description_folder(self.name)
        self._base, stored = self.name, self.path / "config.json"
        adapter = Adapter.in_folder(self.path)
        if adapter and adapter.base_model_name_or_path and not stored.exists():
            self._base = adapter.base_model_name_or_path
            stored = description_folder(self._base) / "config.json"
        self._base_path = stored.parent
        whole_config = read_json(stored) if stored.exists() else {}
        self.is_multimodal, self.config = is_multimodal(whole_config), text_config(whole_config)
        self._has_adapter = adapter is not None
        self.template_reads_clock = False  # This is set when `chat` is first used.
        self.resumes_first_release = False  # True while continuing a stage of the first release.
        if adapter and adapter.task_type == "SEQ_CLS":  # `labels` reads its head's shape.
            self.config |= {"architectures": ["ForSequenceClassification"]} if self.config else {}
        elif adapter and adapter.unties_embeddings and self.config:
            self.config |= {"tie_word_embeddings": False}
        if "model_type" not in self.config:
            raise InputError(
                f"{self.name} holds no config.json with a model_type. Give a model's folder, such "
                "as WORKDIR/rm or WORKDIR/policy once that stage has finished."
            )
        of_adapter = f"{self._base}, the base_model_name_or_path of {self.name},"
        self.arch = read_architecture(
            self.config, self.name if self._base == self.name else of_adapter
        )
        self.notes = read_notes(self.path)
        self._refuse_unimplemented(
            "config.json", unimplemented_keys(self.config, with_defaults(self.config))
        )

    def _refuse_unimplemented(self, file: str, keys: Mapping[str, Any]) -> None:
        """Raises an InputError for these keys, unless the first release trained without them."""
        if not keys:
            return
        listed = ", ".join(f"{key}={json.dumps(value)[:60]}" for key, value in keys.items())
        if trained_by_first_release(self.notes):
            _log.warning(
                "%s was trained without the %s of its %s, and is read so.", self.name, listed, file
            )
            return
        raise InputError(
            f"{self.name} sets {listed} in its {file}, which we don't implement. If that doesn't "
            "change the model's outputs, remove it from a copy of the folder. Otherwise use "
            "another model."
        )

    @functools.cached_property
    def labels(self) -> int:
        """The number of outputs of the classifier head; 0 for a language model."""
        if not self._is_classifier:
            return 0
        if stated := len(self.config.get("id2label") or ()) or self.config.get("num_labels"):
            return stated
        head = self._unchecked_files.tensors.get("score.weight")
        return 2 if head is None else head.get_shape()[0]

    @property
    def heads(self) -> list[str]:
        """The cultures for which a reward model has an output of their own, after its first."""
        return self.notes.get("heads", []) if self.labels > 2 else []

    @property
    def kind(self) -> int:
        """0 for a language model, 1 for any reward model, and else the classifier's `labels`."""
        return self.labels - len(self.heads)

    @property
    def _is_classifier(self) -> bool:
        return "ForSequenceClassification" in str(self.config.get("architectures"))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything but the weights that decides the model's outputs.

        It covers the tokenizer, the chat template with its date, the config keys that affect the
        computation, the end tokens, the suppressed ones and crisp.json. `files.fingerprint` covers
        the weights. Runs store it, so it hashes the files' own contents, and nothing that a library
        derives from them.
        """
        parts = [
            tokenizer_hashes(self._tokenizer_path),
            self.chat.tokenizer.chat_template,
            {key: value for key, value in self.config.items() if not is_inert(key)},
            self.generation.end_ids,
            {key: value for key, value in self.notes.items() if key not in ("version", "cultures")},
            *self.suppressed_ids,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def reads(self, what: str, otherwise: bool = False) -> bool:
        """Returns whether the model was trained to read `what`: the "culture" or the "answer".

        For a model that we didn't train, it returns `otherwise`.
        """
        return self.notes.get(f"reads_{what}", otherwise and not trained_by_us(self.notes))

    def check(self) -> None:
        """Raises an InputError if the tokenizer or the weights don't match the config."""
        _ = self.chat
        if wants_hub_weights.get() or (locate(self._base) and locate(self.name)):
            _ = self.files

    def require_labels(self, labels: int, role: str) -> "ModelFolder":
        """Returns this folder, or raises an InputError unless its `kind` is `labels`.

        `role` names what the model is wanted for, in the message.
        """
        if labels == 2 and str((self.config.get("id2label") or {}).get("0")).lower() == "grounded":
            raise InputError(
                f"{self.name} has grounded as its label 0, but {role} has it as label 1. Swap the "
                "rows of its score.weight, and its id2label."
            )
        if self.kind != labels:
            kinds = {0: "a language model", 1: "a reward model", 2: "a two-class model"}
            raise InputError(
                f"{self.name} is {kinds.get(self.kind, 'a many-class model')}, but {role} must "
                f"be {kinds[labels]}, such as WORKDIR/{('policy', 'rm', 'ngs')[labels]}."
            )
        return self

    @property
    def _tokenizer_path(self) -> Path:
        return self.path if any(self.path.glob("tokenizer*")) else self._base_path

    @functools.cached_property
    def chat(self) -> Chat:
        """The tokenizer, with its chat template."""
        tokenizer = load_tokenizer(self._tokenizer_path, self.name)
        if self._chat_template:
            tokenizer.chat_template = template_for(tokenizer, self._chat_template)
        self.template_reads_clock = "strftime_now(" in str(tokenizer.chat_template)
        tokenizer.chat_template = with_fixed_date(tokenizer.chat_template or "", self.name)
        chat = Chat(
            tokenizer,
            context=max(self.arch.context, trained_length(self.notes)),
            vocab_size=self.arch.vocab_size,
            pad_id=self._classifier_pad_id(tokenizer),
            thinks=self._was_made_to_think(tokenizer),
        )
        check_vocabulary(chat, self.arch.vocab_size, self.name)
        return chat

    def _was_made_to_think(self, tokenizer: Any) -> bool:
        """Returns whether the model was trained with a think block.

        The first release gave one to any model whose template mentions it.
        """
        style = self.notes.get("format")
        is_old_json = trained_by_first_release(self.notes) and style == "json"
        is_older = self.resumes_first_release or is_old_json
        return style == "think" or (is_older and "</think>" in str(tokenizer.chat_template))

    def _classifier_pad_id(self, tokenizer: Any) -> int | None:
        """Returns the token that a classifier's head skips, or None for a language model."""
        if not self._is_classifier:
            return None
        if self.notes and self._base != self.name:  # Our adapter's config is that of its base.
            return tokenizer.pad_token_id
        return with_defaults(self.config)["pad_token_id"]

    @functools.cached_property
    def files(self) -> WeightFiles:
        """The weight files, checked against the config."""
        self._unchecked_files.check(self.arch, self.labels)
        return self._unchecked_files

    @functools.cached_property
    def _unchecked_files(self) -> WeightFiles:
        return WeightFiles(weights_folder(self._base), weights_folder(self.name))

    @functools.cached_property
    def generation(self) -> Generation:
        """The generation settings, of the base model first if this is an adapter."""
        return Generation([self._base_path, self.path])

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends a turn: the configs', the tokenizer's and the chat template's.

        All sampling reads this, so it also refuses generation settings that our sampler can't
        follow.
        """
        rules = self.generation.token_rules
        if self.suppressed_ids:
            del rules["suppress_tokens"]
        self._refuse_unimplemented(f"{GENERATION_FILE} or config.json", rules)
        closing = [i for i in self.chat.reply_suffix if i in self.chat.control_ids][:1]
        named = [*closing, self.chat.tokenizer.eos_token_id, *self.generation.end_ids]
        if found := [i for i in named if i is not None and i < self.arch.vocab_size]:
            return tuple(dict.fromkeys(found))
        raise InputError(
            f"{self.name} names no end token that its weights have. Set eos_token_id in its "
            f"{GENERATION_FILE}."
        )

    @property
    def suppressed_ids(self) -> tuple[int, ...]:
        """The tokens that are never sampled, such as Gemma 4's for images and sound.

        Only control tokens can be, since a format or a constraint may need any other.
        """
        ids = self.generation.token_rules.get("suppress_tokens")
        if not isinstance(ids, list) or trained_by_first_release(self.notes):
            return ()
        spare = self.chat.control_ids - {*self.chat.reply_suffix, *self.generation.end_ids}
        return tuple(ids) if all(isinstance(i, int) and i in spare for i in ids) else ()

    def load(
        self,
        runtime: Runtime,
        *,
        labels: int | None = None,
        tuning: Tuning | None = None,
        seed: int = 0,
        merged: bool = False,
    ) -> Decoder:
        """Returns the decoder, with its weights sharded over the runtime's mesh.

        Args:
            runtime: the mesh and the precision.
            labels: the outputs of a classifier head, or 0 for a language model. By default the
                checkpoint's own head is kept.
            tuning: which weights are trained. By default all are frozen.
            seed: the seed of new adapters and a new head.
            merged: whether earlier LoRA updates must be merged into the weights. Otherwise frozen
                bfloat16 weights keep them as separate adapters, so that rounding doesn't undo them.
        """
        labels = self.labels if labels is None else labels
        if self.labels not in (0, labels):
            _log.info("The head of %s has %d outputs, and is not used.", self.name, self.labels)
        if tuning and 0 < tuning.layers < self.arch.layers:
            cut_config(self.config, tuning.layers, self.name)  # Refuses what could not be saved.
        ranks = self.files.changes.ranks if runtime.dtype == "bfloat16" and not merged else (0, 0)
        model = Decoder(
            self.arch, labels=labels, tuning=tuning, dtype=runtime.dtype, kept_ranks=ranks
        )
        files = self.files.with_adapters_apart(model.frozen_layers) if any(ranks) else self.files
        return load_weights(model, files, runtime, seed=seed)

    def save(
        self,
        model: Decoder,
        output: epath.PathLike,
        notes: Mapping[str, Any],
        *,
        dtype: str = "float32",
    ) -> None:
        """Writes `model`, which was loaded from this folder, in transformers' format.

        config.json is written last, so a folder that has one is complete. Every host must call it.

        Args:
            model: the decoder to save. With LoRA, the adapter is saved beside the merged weights.
            output: a folder on a disk or in a bucket.
            notes: the contents of crisp.json.
            dtype: the type of the saved weights.
        """
        folder = epath.Path(output)
        base = os.path.abspath(self.path) if self.path == Path(self.name) else self.name
        write_tensors(
            folder,
            model,
            dtype=dtype,
            source_layers=self.arch.layers,
            fuses_experts=not has_trait(self.config["model_type"], "STORES_EXPERTS_APART"),
            # PEFT can't stack adapters, so an adapter trained on another one names no base.
            adapter_base=None if self._has_adapter else base,
            is_multimodal=self.is_multimodal,
        )
        on_leader(lambda: self._write_description(folder, model, notes, dtype))

    def _write_description(
        self, folder: epath.Path, model: Decoder, notes: Mapping[str, Any], dtype: str
    ) -> None:
        if model.score is None:
            write_generation_config(
                folder,
                self.generation,
                source_config=self.config,
                end_ids=self.end_ids,
                suppressed_ids=self.suppressed_ids,
            )
        write_description(
            folder,
            model,
            source_config=self.config,
            chat=self.chat,
            notes=notes,
            dtype=dtype,
            source_pad_id=self._classifier_pad_id(self.chat.tokenizer),
        )
