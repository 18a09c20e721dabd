"""Converts transformers' layouts of experts, scalars and multimodal models to ours, and back."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from crisp_jax.models.families import FAMILIES

_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.")
_FUSED = re.compile(r"(.*\.experts\.)(gate_up_proj|down_proj)")
_SCALARS = ".act_fn.beta", ".act_fn.eps"  # Ours have the shape [1], as no weight lacks an axis.
# Some trainers repeat the text model's prefix each time that they save it.
_TEXT = re.compile(r"^(language_model\.|model\.(language_model\.)+)")
# The modules for images and sound, and Qwen3.5's head for drafting tokens.
OTHER_PARTS = (
    "vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio|"
    "vision_embedder|mtp"
)
# transformers' text model reads none of these from the outer config.
_OUTER_KEY = re.compile(
    r"(text|vision|audio)_config|(mm|vision_soft)_tokens_per_image|hidden_size|language_model_only"
    r"|(pad|boi|eoi|boa|eoa|image|video|audio|vision_start|vision_end)_token_(index|id)"
)


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Returns whether the model has parts for images or sound. We leave those out."""
    return f"{config.get('model_type')}_text" in FAMILIES


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's config, with any outer key that may affect it."""
    if not is_multimodal(config):
        return config
    outer = {key: value for key, value in config.items() if not _OUTER_KEY.fullmatch(key)}
    head = {key: outer[key] for key in outer.keys() & {"architectures", "id2label"}}
    # Gemma ties by default, and Qwen doesn't.
    is_tied = outer.pop("tie_word_embeddings", None)
    if is_tied is False or (is_tied and config["model_type"].startswith("qwen")):
        head["tie_word_embeddings"] = is_tied
    head["model_type"] = f"{config['model_type']}_text"
    return {**outer, **config.get("text_config", {}), **head}


def inside_multimodal(name: str) -> str:
    """Returns the name that a text model's weight has beside a vision tower."""
    return re.sub(r"\bmodel\.layers\.", "model.language_model.layers.", name)


def text_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors without the vision tower's, under a text-only model's names."""
    kept = {}
    for name, tensor in tensors.items():
        if not re.match(rf"(model\.(language_model\.)*)?({OTHER_PARTS})\.", name):
            text_name = _TEXT.sub(lambda found: "model." * found[0].startswith("model."), name)
            kept[text_name] = _Scalar(tensor) if name.endswith(_SCALARS) else tensor
    return kept


def with_experts_stacked(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors with one for each projection of a layer's experts, by expert.

    Some families store `experts.7.NAME` apart. Others store all, with the gate above the up.
    """
    found, experts = dict[str, Any](), dict[str, dict[int, Any]]()
    for name, tensor in tensors.items():
        if number := _EXPERT.search(name):
            experts.setdefault(_EXPERT.sub("", name), {})[int(number[1])] = tensor
        elif fused := _FUSED.fullmatch(name):
            parts = ("down",) if fused[2] == "down_proj" else ("gate", "up")
            for i, part in enumerate(parts):
                found[f"{fused[1]}{part}_proj.weight"] = _Part(tensor, i, len(parts))
        else:
            found[name] = tensor
    return found | {name: _Stacked([own[n] for n in sorted(own)]) for name, own in experts.items()}


def as_stored(
    tensors: Iterable[tuple[str, np.ndarray]], *, fuses_experts: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors under their stored names, which undoes `with_experts_stacked`."""
    gates = {}
    for name, tensor in tensors:
        stem, is_of_experts, rest = name.partition(".experts.")
        if not is_of_experts:
            yield name, tensor.reshape(()) if name.endswith(_SCALARS) else tensor
        elif not fuses_experts:
            yield from ((f"{stem}.experts.{n}.{rest}", expert) for n, expert in enumerate(tensor))
        elif rest == "gate_proj.weight":
            gates[stem] = tensor
        elif rest == "up_proj.weight":
            yield f"{stem}.experts.gate_up_proj", np.concatenate([gates.pop(stem), tensor], 1)
        else:
            yield name.removesuffix(".weight"), tensor


def whole_index(index: Any, rank: int) -> tuple[slice, ...]:
    """Returns an index of slices with one for each of `rank` axes."""
    given = index if isinstance(index, tuple) else (index,)
    return given + (slice(None),) * (rank - len(given))


@dataclasses.dataclass(frozen=True)
class InMemory:
    """A NumPy array with the interface of a safetensors slice."""

    array: np.ndarray

    def get_shape(self) -> list[int]:
        return list(self.array.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.array[index]


@dataclasses.dataclass(frozen=True)
class _Part:
    """One of `count` equal runs of each expert's rows, with the interface of a slice."""

    stored: Any
    number: int
    count: int

    def get_shape(self) -> list[int]:
        shape = self.stored.get_shape()
        return [size // self.count if axis == 1 else size for axis, size in enumerate(shape)]

    def __getitem__(self, index: Any) -> np.ndarray:
        (experts, rows, columns), size = whole_index(index, 3), self.get_shape()[1]
        first, last = (self.number * size + end for end in rows.indices(size)[:2])
        return self.stored[experts, first:last, columns]


@dataclasses.dataclass(frozen=True)
class _Scalar:
    """A stored scalar, with the interface of a safetensors slice of one value."""

    stored: Any

    def get_shape(self) -> list[int]:
        return [1]

    def get_dtype(self) -> str:
        return self.stored.get_dtype()

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.reshape(self.stored[()], 1)[index]


@dataclasses.dataclass(frozen=True)
class _Stacked:
    """Tensors that are stacked lazily, with the interface of a safetensors slice."""

    parts: Sequence[Any]

    def get_shape(self) -> list[int]:
        return [len(self.parts), *self.parts[0].get_shape()]

    def __getitem__(self, index: Any) -> np.ndarray:
        experts, *rest = whole_index(index, len(self.get_shape()))
        return np.stack([part[tuple(rest)] for part in self.parts[experts]])
