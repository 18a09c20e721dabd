"""The supported model families, one module for each transformers `model_type`.

A module defines `NAME`, the prefix of transformers' classes for it, and `architecture`, which reads
its config. It may define `CLASSIFIER`, if its classifier's class has another prefix, and `KEYS`,
the config keys that it reads beyond the common ones (by default `hidden_act` and `sliding_window`).
`ROPE_KEYS` does the same for `rope_parameters`. A config that sets any other key is refused. If
other keys than the number and the types of layers change when a model is cut down, `cut` says how.

`NEEDS_TRANSFORMERS_5` marks a family that version 4 lacks, and `STORES_EXPERTS_APART` one whose
files have tensors for each expert. A family named `X_text` is also read from the multimodal models
of type X.
"""

import copy
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Literal

from crisp_jax.models.architecture import Architecture
from data_gen.common.errors import InputError

FAMILIES = (
    *("qwen3", "qwen3_moe", "qwen2", "llama", "mistral", "smollm3", "gemma2", "gemma3_text"),
    *("cohere2", "apertus", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma4_text", "gemma4_unified_text"),
)
Trait = Literal["NEEDS_TRANSFORMERS_5", "STORES_EXPERTS_APART"]


def family(model_type: str) -> ModuleType:
    """Returns the module of a model family."""
    return importlib.import_module(f"{__name__}.{model_type}")


def class_name(model_type: str, *, is_classifier: bool) -> str:
    """Returns the name of transformers' class for a model, such as "Qwen3ForCausalLM"."""
    module = family(model_type)
    if is_classifier:
        return f"{getattr(module, 'CLASSIFIER', module.NAME)}ForSequenceClassification"
    return f"{module.NAME}ForCausalLM"


def has_trait(model_type: str, trait: Trait) -> bool:
    """Returns whether a family's module sets this flag."""
    return getattr(family(model_type), trait, False)


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config as transformers reads it, with the family's defaults filled in."""
    from transformers import AutoConfig  # Slow to import.

    return AutoConfig.for_model(**copy.deepcopy(config)).to_dict()


def cut_config(config: Mapping[str, Any], layers: int, source: str = "the model") -> dict[str, Any]:
    """Returns the config of a model's lowest `layers`, as transformers must be given it."""
    resolved, changed = with_defaults(config), {"num_hidden_layers": layers}
    if config.get("layer_types"):
        changed["layer_types"] = config["layer_types"][:layers]
    if layers < resolved["num_hidden_layers"] and hasattr(
        own := family(config["model_type"]), "cut"
    ):
        try:
            changed |= own.cut(resolved, layers)
        except ValueError as error:
            raise InputError(f"{source} can't be cut to {layers} layers: {error}.") from None
    return {**config, **changed}


def read_architecture(config: Mapping[str, Any], source: str = "the model") -> Architecture:
    """Returns the architecture that a config.json describes. `source` names it in errors."""
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise InputError(
            f"{source} has the architecture {model_type!r}. Use a model of one of the supported "
            f"families: {', '.join(family(name).NAME for name in FAMILIES)}."
        )
    try:
        return family(model_type).architecture(with_defaults(config))
    except NotImplementedError as feature:
        raise InputError(f"{source} uses {feature}. Use a variant without that.") from None
    except Exception as error:  # transformers raises many kinds for a bad value.
        raise InputError(
            f"{source} has a bad config.json ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:200]}). Correct it, or download the model again."
        ) from error
