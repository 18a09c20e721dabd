"""The public model: a decoder on a mesh, with the tokenizer and template of its folder."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from etils import epath
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from crisp_jax.models.decoder import (
    Decoder,
    Tuning,
    Weights,
    named_weights,
    split_trained,
    with_weights,
    without_adapters,
)
from crisp_jax.models.delta_net import EXACT_WEIGHTS
from crisp_jax.models.heads import classify, hidden_states
from crisp_jax.models.int8 import in_int8
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.io.weights import new_adapters
from crisp_jax.models.logits import to_logits
from crisp_jax.models.pack import Pack
from crisp_jax.models.trial import with_working_kernels
from crisp_jax.parallel.runtime import Runtime


class Model(nnx.Module):
    """A language model or a classifier, as an ordinary Flax NNX module. `load_model` makes one.

    Its trained weights are `nnx.Param`s, and its frozen ones are variables of another type.

    Attributes:
        decoder: the network, which holds all of the weights.
        runtime: the mesh, the precision and the kernels that it runs with.
    """

    def __init__(
        self, decoder: Decoder, runtime: Runtime, folder: ModelFolder | None = None
    ) -> None:
        self.decoder, self.runtime, self._folder = decoder, runtime, folder

    def __call__(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        """Returns the f32 logits at every token of rows that are padded on the right.

        A classifier gives its head's outputs in place of the vocabulary's.
        """
        tokens = jnp.asarray(tokens, jnp.int32)
        rows, shards = len(tokens), self.runtime.batch_shards
        ids = jnp.pad(tokens, ((0, -rows % shards), (0, 0)))
        zeros = jnp.zeros_like(ids)
        positions = zeros + jnp.arange(ids.shape[1])
        # A pack has one row on each shard, so each shard's rows are laid end to end.
        fields = ids, zeros + jnp.arange(len(ids))[:, None], zeros, positions
        pack = Pack(*(self.runtime.constrain(x.reshape(shards, -1), "batch") for x in fields))
        if self.labels:
            logits = self.classify(pack)
        else:
            hidden = hidden_states(self.decoder, pack, self.runtime)
            cap = self.decoder.arch.logit_cap
            logits = to_logits(hidden, self.decoder.unembedding, self.runtime, cap)
        return logits.reshape(*ids.shape, -1)[:rows]

    def classify(self, pack: Pack) -> Float[Array, "N T labels"]:
        """Returns a classifier's outputs. Those of a response are at its last token."""
        return classify(self.decoder, pack, self.runtime)

    @property
    def labels(self) -> int:
        """The outputs of its classifier head, or 0 for a language model."""
        return 0 if self.decoder.score is None else self.decoder.score.weight.shape[0]

    @property
    def folder(self) -> ModelFolder:
        """Where it came from: the tokenizer, the chat template and how it was trained."""
        assert self._folder is not None, "this model has weights alone, and no tokenizer"
        return self._folder

    @property
    def has_folder(self) -> bool:
        """False inside a compiled program, and for a model that is built from a shape alone."""
        return self._folder is not None

    @property
    def tokenizer(self) -> Any:
        """Its transformers tokenizer."""
        return self.folder.chat.tokenizer

    @property
    def params(self) -> Weights:
        """The weights that are trained, by their dotted names."""
        return split_trained(self.decoder)[0]

    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """Returns a model that has these weights, by their dotted names, and shares the others."""
        return Model(with_weights(self.decoder, params), self.runtime, self._folder)

    def with_new_adapters(self, seed: int) -> "Model":
        """Returns a LoRA model as `load_model` would with that `seed`, sharing frozen weights."""
        if not self.decoder.has_adapters or self.labels:
            raise ValueError("Only a language model with a lora_rank has just adapters to train.")
        return self.with_params(new_adapters(self.decoder, self.runtime, seed))

    def in_int8(self) -> "Model":
        """Returns a frozen model with its layers' matrices in int8, which can't be saved."""
        if self.params:
            raise ValueError("int8 is for frozen models. Load this one with trainable=False.")
        return Model(in_int8(self.decoder, self.runtime), self.runtime, self._folder)

    def as_reference(self, *, int8: bool = False) -> "Model":
        """Returns the reference for a KL term or for DPO, which later training leaves as it is.

        With LoRA it is this model with its adapters off, and takes no more memory. Otherwise it has
        a copy of the trained weights, in the type of frozen ones, or with its matrices in `int8`.
        """
        copies = {
            name: self.runtime.frozen_copy(weight, is_exact=name.endswith(EXACT_WEIGHTS))
            for name, weight in self.params.items()
            if ".lora_" not in name
        }
        decoder = without_adapters(with_weights(self.decoder, copies))
        decoder = in_int8(decoder, self.runtime, nnx.Param) if int8 else decoder
        return Model(decoder, self.runtime, self._folder)

    def save(self, output: epath.PathLike, notes: Mapping[str, Any] | None = None) -> None:
        """Writes a folder that `load_model` and transformers both read. Every host must call it.

        Args:
            output: a folder on a disk or in a bucket.
            notes: what crisp.json says of how the model is prompted. By default, its source's.
        """
        if any(name.endswith("weight_scale") for name in named_weights(self.decoder)):
            raise ValueError("A model in int8 can't be saved. Save the one that it was made from.")
        self.folder.save(self.decoder, output, self.folder.notes if notes is None else notes)


def load_model(
    name: epath.PathLike | ModelFolder,
    *,
    mesh: Mesh | None = None,
    dtype: str = "auto",
    labels: int | None = None,
    trainable: bool = True,
    lora_rank: int = 0,
    lora_alpha: float = 32.0,
    lora_experts: bool = True,
    train_layers: int = 0,
    keep_layers: int = 0,
    chat_template: str = "",
    seed: int = 0,
    runtime: Runtime | None = None,
) -> Model:
    """Loads a transformers checkpoint onto a mesh.

    Args:
        name: a folder, a `gs://` path or a hub name.
        mesh: from `make_mesh`. By default, FSDP over all devices.
        dtype: of activations and frozen weights. "auto" is float32 on a CPU, and bfloat16
            elsewhere. Trained weights are always float32.
        labels: 0 for a language model, 1 for a reward model, 2 for a two-class head. By default
            it keeps the checkpoint's own head.
        trainable: False freezes every weight.
        lora_rank: above 0, adapters of this rank are trained in place of the layers' weights.
        lora_alpha: adapters are scaled by `lora_alpha / lora_rank`.
        lora_experts: whether each expert of a mixture gets adapters too.
        train_layers: above 0, only this many top layers are trained, with what follows them.
        keep_layers: above 0, the model is cut down to this many of its lowest layers.
        chat_template: "plain", "chatml" or a Jinja file, in place of the model's own.
        seed: of new adapters and a new head.
        runtime: another model's `runtime`, in place of `mesh` and `dtype`.
    """
    if runtime is not None and (mesh is not None or dtype != "auto"):
        raise ValueError("A runtime has its own mesh and dtype. Give either it, or those.")
    if not trainable and (lora_rank or train_layers or keep_layers):
        raise ValueError("lora_rank, train_layers and keep_layers need trainable=True.")
    if not isinstance(name, ModelFolder):
        folder = ModelFolder(name, chat_template)
    else:
        folder = ModelFolder(name.name, chat_template) if chat_template else name
    runtime = runtime or with_working_kernels(Runtime.create(mesh, dtype=dtype))
    tuning = Tuning(
        train_layers=train_layers,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_experts=lora_experts,
        layers=keep_layers,
    )
    decoder = folder.load(runtime, labels=labels, tuning=tuning if trainable else None, seed=seed)
    return Model(decoder, runtime, folder)
