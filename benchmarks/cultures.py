"""Measures whether GRPO teaches SmolLM2 to act by culture, with controls that must fail.

    python benchmarks/cultures.py --workdir runs/cultures

It runs `first_run`, and then each control from that run's warm start and scorers. The same command
continues a run that was stopped.

Each figure covers eight outputs at temperature 1 for each test scenario.
"""

import argparse
import collections
import json
import logging
import random
from pathlib import Path

import numpy as np

import crisp_jax
from crisp_jax.data.planted import follows_norm
from data_gen.records import ScoredScenario, read_records, write_records

TRIALS = {
    "no_ngs": ("grpo.rewards.ngs=0",),
    "not_told": ("policy.reads_culture=False",),
    "shuffled": ("grpo.rewards.ngs=0", "grpo.reward_model={root}/shuffled_labels/rm"),
}
_SAMPLES = 8


def measure(policy: Path, scenarios: list[ScoredScenario], *, is_told: bool) -> dict[str, float]:
    """Shares of all test outputs, at temperature 1. An invalid one is wrong."""
    rows = [row for row in scenarios if row.split == "test"]
    prompts = [crisp_jax.with_culture(row.prompt, row.culture * is_told) for row in rows]
    outputs = crisp_jax.Generator(policy).generate(prompts, n=_SAMPLES)
    hits = collections.defaultdict(list)
    for row, group in zip(rows, outputs, strict=True):
        for output in group:
            for key in ("compliance", row.culture):
                hits[key].append(follows_norm(row.norm, output.answer))
            hits["grounded"].append(follows_norm(row.norm, output.rationale))
            hits["invalid"].append(not output.valid)
    return {key: round(float(np.mean(values)), 3) for key, values in sorted(hits.items())}


def train_on_shuffled_labels(scenarios: list[ScoredScenario], workdir: Path) -> None:
    rng, rows = random.Random(0), [row.model_copy(deep=True) for row in scenarios]
    for row in rows:
        scores = rng.sample([response.score for response in row.responses], len(row.responses))
        for response, score in zip(row.responses, scores, strict=True):
            response.score = score
    write_records(workdir / "data/scored.jsonl", rows)
    config = crisp_jax.load_config("first_run", [f"data.path={workdir}/data"])
    crisp_jax.train_reward_model(config, workdir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--trials", nargs="*", choices=list(TRIALS), default=list(TRIALS))
    args = parser.parse_args()
    logging.basicConfig(level="WARNING")
    root, first = args.workdir, args.workdir / "first_run"
    crisp_jax.run_pipeline(crisp_jax.load_config("first_run"), first)
    scenarios = read_records(first / "planted/data", ScoredScenario)

    def show(name: str, policy: Path, *, is_told: bool = True) -> None:
        if not (path := root / f"{name}.json").exists():
            path.write_text(json.dumps(measure(policy, scenarios, is_told=is_told)))
        print(name, path.read_text(), flush=True)

    show("warm_start", first / "sft")
    show("first_run", first / "policy")
    for name in args.trials:
        overrides = [override.format(root=root) for override in TRIALS[name]]
        config = crisp_jax.load_config("first_run", ["grpo.eval_prompts=1", *overrides])
        config.stages, config.policy.model = ("grpo",), str(first / "sft")
        config.grpo.reward_model = config.grpo.reward_model or str(first / "rm")
        config.grpo.ngs_model = str(first / "ngs")
        if name == "shuffled":
            train_on_shuffled_labels(scenarios, root / "shuffled_labels")
        crisp_jax.train_grpo(config, root / name)
        show(name, root / name / "policy", is_told=name != "not_told")


if __name__ == "__main__":
    main()
