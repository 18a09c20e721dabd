"""Loads and saves safetensors weights, shard by shard."""

import copy
import functools
import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialise

from crisp_jax.models.architecture import Architecture, DeltaNetKind
from crisp_jax.models.decoder import Decoder, Weights, map_weights, named_weights, split_trained
from crisp_jax.models.delta_net import stored_channels
from crisp_jax.models.io import adapters, layouts
from crisp_jax.models.io.adapters import Adapter
from crisp_jax.models.io.apart import Changes
from crisp_jax.models.io.remote import FLOAT_TYPES, open_remote
from crisp_jax.models.io.sources import INDEX_FILE, weight_file_names
from crisp_jax.parallel.hosts import is_leader, on_leader, to_host
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.workdir.files import is_remote
from data_gen.common.errors import InputError
from data_gen.common.outages import check_outage

FILE_BYTES = 2 << 30
READERS = 8  # Parallel reads hide a bucket's latency.
_BY_CHANNEL = re.compile(r"\.(in_proj_qkv|conv1d)\.(weight|lora_b|kept_b)$")


class WeightFiles:
    """The tensors of a model's folder, on a disk or in a bucket. They are read only when sliced."""

    def __init__(self, folder: epath.Path, adapter_folder: epath.Path | None = None) -> None:
        self.folder = adapter_folder or folder
        self.tensors: dict[str, Any] = {}
        for name in weight_file_names(folder):
            self.tensors |= layouts.text_tensors(_open(folder / name))
        if quantised := [n for n, t in self.tensors.items() if t.get_dtype() not in FLOAT_TYPES]:
            raise InputError(
                f"{folder} has quantised weights: {quantised[0]} is "
                f"{self.tensors[quantised[0]].get_dtype()}. Use the model in bfloat16 or float32."
            )
        self.tensors = layouts.with_experts_stacked(self.tensors)
        # A base may have an adapter of its own.
        for source in dict.fromkeys([folder, self.folder]):
            if adapter := Adapter.in_folder(source):
                self.tensors = adapter.applied(
                    self.tensors, _open(source / adapters.WEIGHTS_FILE), source
                )

    @functools.cached_property
    def changes(self) -> Changes:
        """The LoRA updates that are merged into these weights: a PEFT adapter's, or our runs'."""
        if (peft := Changes.among(self.tensors)).by_name:
            return peft
        ours = []
        for folder in (self.folder / adapters.KEPT_FOLDER, self.folder / adapters.FOLDER):
            if adapter := Adapter.in_folder(folder):
                tensors = _open(folder / adapters.WEIGHTS_FILE)
                ours.append(Changes.among(adapter.applied(self.tensors, tensors, folder)))
        return Changes.joined(ours)

    def with_adapters_apart(self, layers: int) -> "WeightFiles":
        """Returns a copy in which the lowest `layers` have their LoRA updates unmerged."""
        apart = copy.copy(self)
        apart.tensors = self.changes.taken_out(self.tensors, layers)
        return apart

    def check(self, arch: Architecture, labels: int) -> None:
        """Raises an InputError if a tensor is missing, unexpected or of the wrong shape."""
        model = Decoder(arch, labels=labels)
        shapes = {
            stored: v.get_value().shape[name.startswith("stacks.") :]
            for name, v in named_weights(model).items()
            for stored in _stored_names(model, name)
        }
        # A classifier has no use for the head of the language model that it came from.
        harmless: tuple[str, ...] = ("rotary_emb.inv_freq",)
        if labels or arch.tied:
            harmless += ("lm_head.weight",)
        # Gemma 4 is published with keys for the layers that read another's, which nothing uses.
        harmless += tuple(
            f"layers.{i}.self_attn.{part}.weight"
            for i, kind in enumerate(arch.kinds)
            for part in ("k_proj", "v_proj", "k_norm")
            if not kind.mixer.has_cache
        )
        if unused := [n for n in self.tensors if n not in shapes and not n.endswith(harmless)]:
            raise InputError(
                f"{self.folder} has {len(unused)} weights that its config.json has no place for, "
                f"such as {min(unused)}. Correct that file, or export the model again."
            )
        for name, shape in shapes.items():
            self._tensor(name, shape)
        if not labels and arch.tied and "lm_head.weight" in self.tensors:
            # An untied head differs in every row, or only in the last rows, those of added tokens.
            V, shape = arch.vocab_size, shapes["model.embed_tokens.weight"]
            spans = slice(0, min(64, V)), slice(max(V - 1024, 0), V)
            head, embeddings = (
                np.concatenate([self.read(name, shape, (rows, slice(None))) for rows in spans])
                for name in ("lm_head.weight", "model.embed_tokens.weight")
            )
            if not np.array_equal(head, embeddings):
                raise InputError(
                    f"{self.folder} has an lm_head.weight of its own, but its config.json ties it "
                    "to the embeddings. Set tie_word_embeddings to false there."
                )

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        return self._tensor(name, shape)[index]

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        tensor = self.tensors.get(name)
        if tensor is None or tuple(tensor.get_shape()) != shape:
            raise InputError(
                f"{self.folder} has no weight {name} of shape {shape}, which its config.json "
                "implies. Download or export the model again."
            )
        return tensor

    def fingerprint(self) -> str:
        """Returns a hash of every tensor's first rows, which tells trained models apart."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        def first_rows(name: str) -> bytes:
            shape = (tensor := self.tensors[name]).get_shape()
            rows = tensor[:, :1, :] if len(shape) == 3 else tensor[: min(4, shape[0])]
            return name.encode() + rows.astype(np.float32).tobytes()

        with ThreadPoolExecutor(READERS) as pool:
            parts = pool.map(first_rows, sorted(self.tensors))
            return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _open(path: epath.Path) -> dict[str, Any]:
    try:
        if is_remote(path):
            return open_remote(str(path))
        file = safe_open(path, framework="numpy")
    except (OSError, ValueError, SafetensorError) as error:
        check_outage(error, path)
        raise InputError(
            f"{path} is missing or damaged ({error}). Download or export the model again, as "
            "safetensors: pickled weights are never loaded."
        ) from error
    return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118


def shard_abstract(model: Decoder, runtime: Runtime) -> Decoder:
    """Returns the abstract model with a sharding on each weight's shape."""

    def place(_: str, v: nnx.Variable) -> jax.ShapeDtypeStruct:
        shape, dtype = v.get_value().shape, v.get_value().dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=runtime.sharding(shape, v.axes))

    return map_weights(place, model)


def load_weights(
    model: Decoder,
    files: WeightFiles | None,
    runtime: Runtime,
    *,
    seed: int = 0,
) -> Decoder:
    """Returns the abstract `model` with real weights. Each host reads only its own shards.

    Trained adapters, and a head that the files lack, are newly initialised. With `files=None`,
    every weight is.
    """

    def fill(name: str, v: nnx.Variable) -> jax.Array:
        spec = v.get_value()
        stored = _stored_names(model, name)
        new_head = (
            name == "score.weight" and isinstance(v, nnx.Param) and not _is_stored(files, name, v)
        )
        if files is None or new_head or ".lora_" in name:
            return _new_weight(name, spec, seed)

        box = _local_bounding_box(spec)
        block = np.empty([side.stop - side.start for side in box], spec.dtype)
        order = _row_order(model, name)

        def read_layer(i: int) -> None:
            if order is None:
                block[i] = files.read(stored[i], spec.shape[1:], box[1:])
            else:
                whole = files.read(stored[i], spec.shape[1:], (slice(None), *box[2:]))
                block[i] = whole[order[box[1]]]

        def shard(index: Any) -> np.ndarray:
            spans = (part.indices(size) for part, size in zip(index, spec.shape, strict=True))
            sides = zip(spans, box, strict=True)
            return block[tuple(slice(a - side.start, b - side.start) for (a, b, _), side in sides)]

        if name.startswith("stacks."):
            list(pool.map(read_layer, range(len(stored))))
        else:
            # A model that is cut down takes only the first layers' part of what all layers share.
            shape = files.tensors[stored[0]].get_shape() if "per_layer" in name else spec.shape
            block[:] = files.read(stored[0], tuple(shape), box)
        return jax.make_array_from_callback(spec.shape, spec.sharding, shard)

    with ThreadPoolExecutor(READERS) as pool:
        return map_weights(fill, shard_abstract(model, runtime))


def new_adapters(model: Decoder, runtime: Runtime, seed: int) -> Weights:
    """Returns the adapters that `load_weights` would give the model under that seed."""
    shapes, _ = split_trained(shard_abstract(model, runtime))
    return {name: _new_weight(name, spec, seed) for name, spec in shapes.items()}


def _new_weight(name: str, spec: Any, seed: int) -> jax.Array:
    fresh = _initial_value(name, spec.shape, seed).astype(spec.dtype)
    return jax.make_array_from_callback(spec.shape, spec.sharding, lambda i: fresh[i])


def _local_bounding_box(spec: jax.ShapeDtypeStruct) -> tuple[slice, ...]:
    """Returns the smallest slice of an array that covers all of this host's shards."""
    indices = spec.sharding.addressable_devices_indices_map(spec.shape).values()
    axes = zip(spec.shape, zip(*indices, strict=True), strict=True)
    spans = ([part.indices(size) for part in parts] for size, parts in axes)
    return tuple(slice(min(own)[0], max(own)[1]) for own in spans)


def save_weights(model: Decoder, folder: epath.Path, *, dtype: str, fuses_experts: bool) -> None:
    """Writes transformers' weight files, with adapters merged. Every host must call it."""
    pending: dict[str, np.ndarray] = {}
    weight_map: dict[str, str] = {}
    total = 0

    def flush(file: str) -> None:
        (folder / file).write_bytes(serialise(pending, metadata={"format": "pt"}))
        weight_map.update(dict.fromkeys(pending, file))
        pending.clear()

    for name, tensor in layouts.as_stored(_merged_tensors(model), fuses_experts=fuses_experts):
        if not is_leader():
            continue
        if sum(x.nbytes for x in pending.values()) > FILE_BYTES:
            flush(f"model-{len(set(weight_map.values())):05}.safetensors")
        pending[name] = np.asarray(tensor, dtype, order="C")
        total += pending[name].nbytes
    if not is_leader():
        return
    if weight_map:
        flush(f"model-{len(set(weight_map.values())):05}.safetensors")
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=1))
        (folder / "model.safetensors").unlink(missing_ok=True)
    else:
        flush("model.safetensors")
        (folder / INDEX_FILE).unlink(missing_ok=True)


def save_adapter(model: Decoder, folder: epath.Path, base: str | None) -> None:
    """Writes a LoRA model's trained weights as a PEFT adapter. Every host must call it."""
    tensors = by_layer(model, split_trained(model)[0])
    on_leader(lambda: adapters.write_adapter(folder, tensors, model.lora_scale, base))


def save_kept_adapters(model: Decoder, folder: epath.Path) -> None:
    """Writes a model's frozen adapters, if it has any, as PEFT does. Every host must call it."""
    kept = {name: v.get_value() for name, v in named_weights(model).items() if ".kept_" in name}
    if tensors := {n.replace(".kept_", ".lora_"): t for n, t in by_layer(model, kept).items()}:
        on_leader(lambda: adapters.write_adapter(folder, tensors, 1.0, None))


def by_layer(model: Decoder, weights: Weights) -> dict[str, np.ndarray]:
    """Returns some of the model's weights on the host, in transformers' names and order."""
    return {
        stored: _in_stored_order(model, name, value[i] if name.startswith("stacks.") else value)
        for name, value in to_host(weights).items()
        for i, stored in enumerate(_stored_names(model, name))
    }


def _merged_tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the merged tensors under transformers' names, without gathering the whole model."""
    weights = {name: v.get_value() for name, v in named_weights(model).items()}
    for name, value in weights.items():
        if ".lora_" in name or ".kept_" in name:
            continue
        stem, stacked = name.removesuffix("weight"), name.startswith("stacks.")
        changes = [
            (factor, to_host(weights[f"{stem}{kind}_a"]), to_host(weights[f"{stem}{kind}_b"]))
            for kind, factor in (("kept", 1.0), ("lora", model.lora_scale))
            if f"{stem}{kind}_a" in weights
        ]
        whole = to_host(value) if value.is_fully_addressable or not stacked else None
        for i, stored in enumerate(_stored_names(model, name)):
            tensor = to_host(value[i]) if whole is None else whole[i] if stacked else whole
            for factor, a, b in changes:
                tensor = tensor.astype(np.float32) + factor * b[i] @ a[i]
            yield stored, _in_stored_order(model, name, tensor)


def _row_order(model: Decoder, name: str) -> np.ndarray | None:
    """Returns the stored index of each row of one of our weights, if the two orders differ."""
    if not _BY_CHANNEL.search(name):
        return None
    mixer = model.arch.kinds[model.layers_of(name)[0]].mixer
    assert isinstance(mixer, DeltaNetKind)
    return stored_channels(mixer)


def _in_stored_order(model: Decoder, name: str, tensor: ArrayLike) -> np.ndarray:
    order, rows = _row_order(model, name), np.asarray(tensor)
    return rows if order is None else rows[np.argsort(order)]


def _stored_names(model: Decoder, name: str) -> list[str]:
    """Returns transformers' names for one of our weights: one name for each layer of a stack."""
    if not name.startswith("stacks."):
        return [name if name.startswith(("score.", "lm_head.")) else f"model.{name}"]
    return [f"model.layers.{i}.{name.split('.', 2)[2]}" for i in model.layers_of(name)]


def _is_stored(files: WeightFiles | None, name: str, v: nnx.Variable) -> bool:
    tensor = files.tensors.get(name) if files else None
    return tensor is not None and tuple(tensor.get_shape()) == v.get_value().shape


def _initial_value(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    if name.endswith(("bias", "lora_b")):
        return np.zeros(shape, np.float32)
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
