"""Rewrites the settings that release 0.1 stored, which are version 1, in today's keys.

released_defaults.json holds that release's defaults, and released_configs.json what each of its
installed configs set. Neither ever changes. Whoever adds, deletes or renames a key says here what
a stored run means by it. Until then a run is refused for a key that only one side has, and the
tests of stored workdirs fail.
"""

import copy
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crisp_jax.config.rewards import normalised
from data_gen.common.settings import flatten

VERSION = 2
_TRAINERS = "rm", "ngs", "sft", "dpo", "grpo"
# The dotted keys that version 1 lacks, each with the value that does what its release did.
_ADDED: dict[str, Any] = {
    "rm.culture_heads": False,
    "grpo.accept_edits": False,
    "grpo.int8": [],
    "grpo.distill_weight": 0.0,
    "grpo.teacher": "",
    "grpo.teacher_prompt": "",
    **{f"{trainer}.optimizer": "adamw" for trainer in _TRAINERS},
    **{f"{trainer}.balance_weight": 0.0 for trainer in _TRAINERS},
    # A stored run is now evaluated by the papers' protocols, so these have today's defaults.
    "eval.culshield.position_check": False,
    "eval.culturebank.split_by": "paper",
}
# The dotted keys, or whole blocks, that only version 1 has, and that a stored run can do without.
_DROPPED: tuple[str, ...] = (
    "data.buckets",  # A stage's record keeps it apart. See `bucket_count`.
    "rm.head",
    "ngs.head",
    "grpo.reward_path",
    "grpo.rollout_micro_batch_size",
    "grpo.score_micro_batch_size",
    *(f"{trainer}.micro_batch_size" for trainer in _TRAINERS),
    "eval.protocol",
    "eval.conversations.protocol",
    "eval.culture_nli.protocol",
    "eval.culturebank.protocol",
    "eval.encounters.protocol",
    "eval.global_opinions.protocol",
    "eval.town.protocol",
)
# The keys that a stored sweep may have varied, and that have another name now.
_RENAMED = {
    "grpo.ngs_weight": "grpo.rewards.ngs",
    "grpo.overlong_penalty": "grpo.rewards.overlong",
}


def migrated(settings: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns a stored config, or some of its blocks, with today's keys and the same meaning."""
    settings = copy.deepcopy(dict(settings))
    if version >= 2:
        return settings
    for name, block in settings.items():
        if isinstance(block, dict) and name in _released():
            settings[name] = _released()[name] | block  # The earliest workdirs lack some keys.
    for key, value in _ADDED.items():
        block, name = _block_of(settings, key)
        block.setdefault(name, value)
    for key in _DROPPED:
        block, name = _block_of(settings, key)
        block.pop(name, None)
    for block in filter(None, map(settings.get, _TRAINERS)):
        block.setdefault("lora_experts", not block["lora_rank"])  # Without LoRA it has no effect.
    if "grpo" in settings:
        _move_weights_into_rewards(settings["grpo"])
    return settings


def renamed(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a sweep's values under today's dotted keys."""
    return {_RENAMED.get(key, key): value for key, value in overrides.items()}


def bucket_count(settings: Mapping[str, Any]) -> int:
    """Returns `data.buckets` from a stage's settings as version 1 stored them."""
    return settings.get("data", {}).get("buckets", _released()["data"]["buckets"])


def released_defaults() -> dict[str, Any]:
    """Returns release 0.1's defaults for training, in today's keys."""
    defaults = migrated(_released(), 1)
    return defaults | {name: defaults[name] | {"lora_experts": False} for name in _TRAINERS}


def released_config(name: str) -> dict[str, Any] | None:
    """Returns a training config of release 0.1 in today's keys, or None if it had no such one."""
    if name not in _read("released_configs.json"):
        return None
    values, config = dict(_read("released_configs.json")[name]), copy.deepcopy(_released())
    if sweep := values.pop("sweep", None):
        grid = renamed(dict(flatten(sweep["grid"])))
        values |= {f"sweep.grid.{key}": axis for key, axis in grid.items()}
        values["sweep.seeds"] = sweep["seeds"]
    for key, value in values.items():
        *path, last = key.split(".")
        block = config
        for part in path:
            block = block.setdefault(part, {})
        block[last] = value
    return migrated(config, 1)


def _move_weights_into_rewards(grpo: dict[str, Any]) -> None:
    """Rewrites `rewards` to hold the weights that version 1 had three other keys for."""
    ngs_weight, is_convex = grpo.pop("ngs_weight"), grpo.pop("convex_mix")
    weights = {"ngs": ngs_weight, "rm": 1 - ngs_weight if is_convex else 1}
    items = [item.strip() for item in grpo["rewards"]]
    items = [f"{item}={weights[item]}" if item in weights else item for item in items]
    if penalty := grpo.pop("overlong_penalty"):
        items.append(f"overlong={penalty}")
    grpo["rewards"] = list(normalised(items))


def _block_of(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Returns the block that holds a dotted key, or an empty one, and the key's name in it."""
    *path, name = key.split(".")
    for part in path:
        settings = settings.get(part, {})
    return settings, name


def changed_steps(settings: Mapping[str, Any], *, in_bfloat16: bool) -> list[str]:
    """Returns a sentence for each fix that changes the steps of a stage of version 1."""
    grpo = settings.get("grpo", {})
    has_adapters = any(value for key, value in flatten(settings) if key.endswith(".lora_rank"))
    terms = {term.partition(":")[0].partition("=")[0].strip() for term in grpo.get("rewards", ())}
    changes = {
        "The KL term is weighted by the ratio, which makes its gradient unbiased.": (
            grpo.get("kl_weight")
        ),
        "The loss is over the distribution that top-k and top-p leave.": (
            grpo.get("top_k") or grpo.get("top_p", 1) < 1
        ),
        "Adapters, the starting model's too, are added to a layer's result before it is rounded.": (
            has_adapters and in_bfloat16
        ),
        "An answer that a judge refuses ranks last, and one that it never got has no loss.": (
            terms & {"judge", "environment"}
        ),
        "A turn that ends on another end token than the template's is closed by that too.": (
            grpo.get("environment")
        ),
        "The character's temperature is 0.4, unless llm.roles.character.temperature is set.": (
            grpo.get("environment") == "encounters"
        ),
        "Scorers read whole responses, even past the length that they were trained on.": (
            terms & {"rm", "ngs", "model"}
        ),
    }
    return [sentence for sentence, applies in changes.items() if applies]


def _released() -> dict[str, Any]:
    return _read("released_defaults.json")


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name(name).read_bytes())
