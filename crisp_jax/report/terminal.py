"""Figures as text."""

from collections.abc import Mapping, Sequence

from crisp_jax.report.overview import Card, cards
from crisp_jax.report.page import format_number
from crisp_jax.report.runs import StoredRun

_HEADLINES = {
    "Reward model, held-out pair accuracy": "rm.pair_accuracy",
    "  the longer response wins": "rm.length_baseline",
    "  pairs": "rm.pair_count",
    "NGS, held-out macro-F1": "ngs.macro_f1",
    "SFT, held-out loss": "sft.loss",
    "DPO, held-out pair accuracy": "dpo.pair_accuracy",
    "Calibration, median score": "calibration.median",
    "  scale": "calibration.scale",
    "GRPO, held-out reward before": "policy.reward_before",
    "  reward after": "policy.reward_after",
    "  invalid outputs before": "policy.invalid_share_before",
    "  invalid outputs after": "policy.invalid_share_after",
    "  training groups with no signal": "policy.no_signal_share",
    "  norm-following answers before": "policy.compliance_before",
    "  norm-following answers after": "policy.compliance_after",
}


def trained_figures(results: Mapping[str, float]) -> str:
    """The headline figures, each with its 95% interval where it has one."""
    lines = []
    for label, key in _HEADLINES.items():
        if key in results:
            line = f"{label:<38}{results[key]:.{0 if key.endswith('count') else 3}f}"
            if f"{key}.low" in results:
                low, high = results[f"{key}.low"], results[f"{key}.high"]
                line += f"  (95% interval {low:.3f} to {high:.3f})"
            lines.append(line)
    return "\n".join(lines)


def main_figures(runs: Sequence[StoredRun]) -> str:
    """A line for each figure at the top of each run's report."""
    return "\n\n".join("\n".join([run.name, *map(_line, cards(run))]) for run in runs)


def _line(card: Card) -> str:
    value, low, high = (
        format_number(getattr(card.estimate, part), card.estimate, counts=False)
        for part in ("value", "low", "high")
    )
    interval = "" if card.estimate.low is None else f"  (95% interval {low} to {high})"
    return f"  {card.key:<40}{value}{interval}".replace("−", "-")
