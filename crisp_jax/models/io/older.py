"""Writes files that both transformers 4.57 and 5 read correctly, since inference servers lag."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from etils import epath

from crisp_jax.models.families import has_trait
from crisp_jax.workdir.files import read_json, write_json


def config_for_both(config: dict[str, Any], unread: Collection[str] = ()) -> dict[str, Any]:
    """Returns the config in version 4's spelling, without the RoPE settings in `unread`.

    Version 4 silently ignores `rope_parameters`, and would use its default `rope_theta`.
    """
    from transformers import AutoConfig

    if has_trait(config["model_type"], "NEEDS_TRANSFORMERS_5"):
        return config
    rope = dict(AutoConfig.for_model(**config).to_dict()["rope_parameters"])
    older = {}
    if "full_attention" in rope:  # Gemma 3 has one for each kind of layer.
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    rope = {key: value for key, value in rope.items() if key not in unread}
    older["rope_theta"] = rope.pop("rope_theta")
    older["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    newer = "rope_parameters", "num_local_experts"
    return {key: value for key, value in config.items() if key not in newer} | older


def save_tokenizer(tokenizer: Any, folder: epath.Path) -> None:
    """Saves a tokenizer to a disk or a bucket, with settings that version 4 understands."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        settings = read_json(path := Path(scratch) / "tokenizer_config.json")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_json(path, settings | {"model_input_names": ["input_ids", "attention_mask"]})
        for file in filter(Path.is_file, Path(scratch).iterdir()):
            (folder / file.name).write_bytes(file.read_bytes())
