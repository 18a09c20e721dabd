"""Reads and writes PEFT's adapters. Plain LoRA is merged into the weights as they are read."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from etils import epath
from pydantic import BaseModel
from safetensors.numpy import load as deserialise
from safetensors.numpy import save as serialise

from crisp_jax.models.io import expert_adapters, layouts
from crisp_jax.workdir.files import parse, read_json, write_json
from data_gen.common.errors import InputError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
FOLDER = "adapter"  # The subfolder for a model's adapter, beside its merged weights.
KEPT_FOLDER = "kept_adapter"  # The subfolder for earlier runs' adapters, joined into one.
# Any other key that is set may change what an adapter computes, and is refused.
_KNOWN_KEYS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "auto_mapping"),
    *("lora_alpha", "use_rslora", "ensure_weight_tying", "modules_to_save", "revision"),
    *("alpha_pattern", "lora_B_layout", "unsloth_fused_expert_lora"),
    # These can be read off the tensors.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "target_parameters"),
    # These affect only training.
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size", "loraplus_lr_ratio", "lorap_lr_ratio"),
    *("lorap_emb_lr", "lora_dtype"),
}
# Other initialisations, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_PREFIX = "base_model.model."


class Adapter(BaseModel):
    """The keys of an adapter_config.json that decide how the adapter is merged."""

    base_model_name_or_path: str | None = None
    task_type: str | None = None
    lora_alpha: float
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    # Unsloth's. It has stored the experts' B in two orders, of which the first is PEFT's.
    lora_B_layout: Literal["rank_major", "grouped_by_expert"] | None = None
    unsloth_fused_expert_lora: dict[str, Any] | None = None
    auto_mapping: dict[str, Any] | None = None

    @property
    def unties_embeddings(self) -> bool:
        """Whether PEFT trained a copy of the embeddings or the head, apart from the other."""
        copied = re.search("embed_tokens|lm_head", str(self.modules_to_save))
        return bool(copied) and not self.ensure_weight_tying

    @classmethod
    def in_folder(cls, folder: epath.PathLike) -> "Adapter | None":
        """Returns a folder's adapter config, or None. Anything but plain LoRA is refused."""
        if not (path := epath.Path(folder) / CONFIG_FILE).exists():
            return None
        config = read_json(path)
        features = [key for key, value in config.items() if value and key not in _KNOWN_KEYS]
        if config.get("peft_type") != "LORA":
            features.insert(0, str(config.get("peft_type")))
        if (init := config.get("init_lora_weights", True)) not in _PLAIN_INITS:
            features.append(str(init))
        if features:
            raise unmergeable(folder, features[0])
        if config.get("revision") not in (None, "main"):
            raise InputError(
                f"{path} asks for the revision {config['revision']} of its base model. Download "
                "that into a folder, make this the base_model_name_or_path, and remove revision."
            )
        return parse(path, config, cls)

    def applied(
        self, base: Mapping[str, Any], own: Mapping[str, Any], folder: epath.PathLike
    ) -> dict:
        """Returns the `base` tensors, with the adapter's `own` merged in or put in their place."""
        own = layouts.text_tensors({name.removeprefix(_PREFIX): t for name, t in own.items()})
        by_expert = self.lora_B_layout == "grouped_by_expert"
        own, stored_as = expert_adapters.unfused(
            layouts.with_experts_stacked(own), base, by_expert=by_expert
        )
        is_unsloths = self.unsloth_fused_expert_lora or "unsloth_fixed" in (self.auto_mapping or ())
        if stored_as and is_unsloths and not self.lora_B_layout:
            raise InputError(
                f"The adapter in {folder} doesn't say how its experts' lora_B is ordered, and "
                "Unsloth has used two orders. Merge it with the Unsloth that trained it, or set "
                'lora_B_layout in its adapter_config.json to "rank_major" or "grouped_by_expert".'
            )
        replaced = {n.replace(".base_layer.", "."): t for n, t in own.items() if "lora_" not in n}
        tensors = {**base, **replaced}
        if self.unties_embeddings:  # A head that was tied, and not copied, keeps the old ones.
            tensors.setdefault("lm_head.weight", base["model.embed_tokens.weight"])
        for name, a in own.items():
            target = re.sub(r"\.lora_[AB]\.", ".", name)
            if ".lora_A." in name:
                b, weight = own.get(name.replace(".lora_A.", ".lora_B.")), tensors.get(target)
                rank, columns = a.get_shape()[-2:]
                if not (b and weight and weight.get_shape() == [*b.get_shape()[:-1], columns]):
                    raise _misfit(folder, target, is_fused=target in stored_as)
                module, rank = stored_as.get(target, (target.removesuffix(".weight"), rank))
                scale = self._alpha(module) / (rank**0.5 if self.use_rslora else rank)
                tensors[target] = Merged(weight, a, b, scale)
            elif "lora_" in target:
                raise unmergeable(folder, name)
        return tensors

    def _alpha(self, module: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name counts."""
        names = module, layouts.inside_multimodal(module)
        for pattern, alpha in (self.alpha_pattern or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                return alpha
        return self.lora_alpha


def write_adapter(
    folder: epath.Path, tensors: Mapping[str, np.ndarray], scale: float, base: str | None
) -> None:
    """Writes a PEFT adapter folder.

    `tensors` holds each MODULE.lora_a and MODULE.lora_b, and a classifier's score.weight.
    """
    lora_a = {n.removesuffix(".lora_a"): t for n, t in tensors.items() if n.endswith(".lora_a")}
    modules = [module for module in lora_a if ".experts." not in module]
    rank, has_head = len(lora_a[modules[0]]), "score.weight" in tensors
    renamed = {
        _PREFIX
        + re.sub(r"lora_(.)$", lambda m: f"lora_{m[1].upper()}.weight", n): np.ascontiguousarray(t)
        for n, t in expert_adapters.fused(tensors).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS_FILE).write_bytes(serialise(renamed, metadata={"format": "pt"}))
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if has_head else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": sorted({module.rpartition(".")[2] for module in modules}),
        "layers_to_transform": sorted({int(module.split(".")[2]) for module in lora_a}),
        "modules_to_save": ["score"] if has_head else None,
        "inference_mode": True,
    }
    if experts := expert_adapters.expert_modules(tensors):
        of_experts = lora_a[f"{experts[0]}.down_proj"].shape[1]
        ranks = {"experts.gate_up_proj": 2 * of_experts, "experts.down_proj": of_experts}
        stems = (module.removeprefix("model.").removesuffix("experts") for module in experts)
        config["target_parameters"] = [stem + name for stem in stems for name in ranks]
        config["rank_pattern"] = ranks
        config["alpha_pattern"] = {name: scale * own for name, own in ranks.items()}
    write_json(folder / CONFIG_FILE, config)


def move_into_multimodal(folder: epath.Path) -> None:
    """Renames a written adapter's modules to those of a text model beside a vision tower."""
    tensors = deserialise((folder / WEIGHTS_FILE).read_bytes())
    renamed = {layouts.inside_multimodal(name): tensor for name, tensor in tensors.items()}
    (folder / WEIGHTS_FILE).write_bytes(serialise(renamed, metadata={"format": "pt"}))
    # The towers have modules of the same names as the text model's.
    config = read_json(folder / CONFIG_FILE) | {
        "exclude_modules": rf".*({layouts.OTHER_PARTS})\..*"
    }
    write_json(folder / CONFIG_FILE, config)


def _misfit(folder: epath.PathLike, target: str, *, is_fused: bool) -> InputError:
    older = " If PEFT 0.18 made it, merge it with that release, whose layout of experts differs."
    return InputError(
        f"The adapter in {folder} changes {target}, which its base model lacks in that shape. "
        f"Correct base_model_name_or_path in its adapter_config.json.{older if is_fused else ''}"
    )


def unmergeable(folder: epath.PathLike, feature: str) -> InputError:
    """Returns the error for an adapter that uses a feature beyond plain LoRA."""
    return InputError(
        f"The adapter in {folder} uses {feature}, and only plain LoRA is read. Merge it with "
        "peft's merge_and_unload, and save that model to a new folder."
    )


@dataclasses.dataclass(frozen=True)
class Merged:
    """W + scale B A, computed lazily, with the interface of a safetensors slice."""

    weight: Any
    a: Any
    b: Any
    scale: float

    def get_shape(self) -> list[int]:
        return self.weight.get_shape()

    def __getitem__(self, index: Any) -> np.ndarray:
        index = layouts.whole_index(index, len(self.get_shape()))
        return self.weight[index].astype(np.float32) + self.change(index)

    def change(self, index: tuple[slice, ...]) -> np.ndarray:
        *experts, rows, columns = layouts.whole_index(index, len(self.get_shape()))
        b, a = self.b[(*experts, rows)], self.a[(*experts, slice(None), columns)]
        return np.float32(self.scale) * b.astype(np.float32) @ a.astype(np.float32)
