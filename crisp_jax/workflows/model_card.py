"""Writes an export's README.md: what the model reads, its calibration, data and figures."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
from etils import epath

from crisp_jax.data.culture import with_culture
from crisp_jax.models.cuts import as_turns
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.report.counts import count_of
from crisp_jax.rewards.calibration import Calibration
from crisp_jax.sampling.format import instructed
from crisp_jax.sampling.prompts import stored_format
from crisp_jax.sampling.thinking import own_block
from crisp_jax.workdir.files import as_path, write_text
from crisp_jax.workdir.record import read_record

_REWARD_FILE = Path(__file__).parents[1] / "adapters" / "crisp_reward.py"
_FIGURES = {
    "pair_accuracy": "Pair accuracy",
    "length_baseline": "Pair accuracy of preferring the longer response",
    "macro_f1": "Macro-F1",
    "loss": "Loss",
    "reward_before": "Reward before GRPO",
    "reward_after": "Reward after GRPO",
    "invalid_share_after": "Share of invalid outputs",
}


def write_card(
    source: ModelFolder, target: epath.Path, calibration: Calibration | None, *, is_adapter: bool
) -> None:
    """Writes the card, and for a scorer the reward function that it shows."""
    record = read_record(as_path(source.name))
    settings, results = (record.settings, record.results or {}) if record else ({}, {})
    block = settings.get(("policy", "rm", "ngs")[source.kind], {})
    figures = [
        (_FIGURES[name], value, results.get(f"{key}.low"), results.get(f"{key}.high"), count)
        for key, value in results.items()
        if (name := key.partition(".")[2]) in _FIGURES and (count := count_of(key, results))
    ]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"code": _as_code, "literal": _as_literal}
    card = templates.get_template("model_card.md.jinja").render(
        labels=source.kind,
        notes=source.notes,
        calibration=calibration,
        is_adapter=is_adapter,
        base=_public_name(block.get("model", "")),
        data=_public_name(settings.get("data", {}).get("path", "")),
        steps=record.step if record else 0,
        figures=figures,
        question=_sample_question(source),
        thinks=stored_format(source).thinks
        if not source.labels and own_block(source.chat)
        else None,
    )
    write_text(target / "README.md", card)
    if source.labels:
        write_text(target / _REWARD_FILE.name, _REWARD_FILE.read_text(encoding="utf-8"))


def _sample_question(source: ModelFolder) -> str:
    """Returns a user's turn as a policy had it in training."""
    notes, question = source.notes, "A neighbour has invited me to dinner. What should I bring?"
    culture = (notes.get("cultures") or ["NAME"])[0] if source.reads("culture") else ""
    how = notes.get("instruction", ""), notes.get("format", "plain")
    return as_turns(instructed(with_culture(question, culture), *how))[-1]["content"]


def _public_name(name: str) -> str:
    """A card gets published, so it names a file or a folder without the path to it."""
    is_path = re.match(r"[/~.]|\w+://", name) or (name and as_path(name).exists())
    return PurePosixPath(name).name if is_path else name


def _as_literal(text: str) -> str:
    """Returns a Python string that can't end the code block in which it stands."""
    return ascii(text).replace("`", r"\x60")


def _as_code(text: Any) -> str:
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"
