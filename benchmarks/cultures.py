"""Measures whether GRPO teaches SmolLM2 to act by culture, with controls that must fail.

    python benchmarks/cultures.py --workdir runs/cultures

Every trial takes the world and the scorers of one `first_run`, and goes on with its warm start. It
takes hours on two cores, and the same command continues.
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

# A more even warm start: GRPO can't find an action that the policy hardly ever samples.
RECIPE = "sft.steps=40", "sft.learning_rate=1e-4", "sft.final_share=0", "grpo.steps=100"
TRIALS = {
    "seed_0": (),
    "seed_1": ("seed=1",),
    "seed_2": ("seed=2",),
    "no_ngs": ("grpo.ngs_weight=0",),
    "not_told": ("policy.reads_culture=False",),
    "shuffled": ("grpo.ngs_weight=0", "grpo.reward_model={root}/shuffled_labels/rm"),
}
_SAMPLES = 4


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
    root, shared = args.workdir, args.workdir / "first_run"
    if not (shared / "report.html").exists():
        crisp_jax.run_pipeline(crisp_jax.load_config("first_run"), shared)
    scenarios = read_records(shared / "planted/data", ScoredScenario)

    def show(name: str, policy: Path, *, is_told: bool = True) -> None:
        if not (path := root / f"{name}.json").exists():
            path.write_text(json.dumps(measure(policy, scenarios, is_told=is_told)))
        print(name, path.read_text(), flush=True)

    show("first_run", shared / "policy")
    for name in args.trials:
        overrides = [override.format(root=root) for override in TRIALS[name]]
        config = crisp_jax.load_config("first_run", [*RECIPE, *overrides, "grpo.eval_prompts=1"])
        if name == "shuffled":
            train_on_shuffled_labels(scenarios, root / "shuffled_labels")
        config.init_from = str(shared)
        crisp_jax.train_sft(config, root / name)
        show(f"{name}_before", root / name / "sft", is_told=config.policy.reads_culture)
        crisp_jax.train_grpo(config, root / name)
        show(name, root / name / "policy", is_told=config.policy.reads_culture)


if __name__ == "__main__":
    main()
