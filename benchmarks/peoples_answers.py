"""Measures the `everyday` config on BLEnD, beside its controls, SFT, DPO and distillation.

    python benchmarks/peoples_answers.py --blend BLEnD/data/annotations --workdir runs/people

All seeds share one reward model. Each has a warm start, from which its other trials go on. The
same command continues a run that was stopped, and prints the figures of all that has been trained.
"""

import argparse
import collections
import json
import logging
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import crisp_jax
from crisp_jax.evals.results import Result
from crisp_jax.statistics.estimates import mean

_HALF = "grpo.responses=1536"
_SHOWN = "People here say: {{ responses }}. {{ prompt }}"
_TAUGHT = "grpo.distill_weight=1", "grpo.kl_weight=0", f"grpo.teacher_prompt={_SHOWN}"
# By trial: its stage, and its overrides. SFT and DPO get the time that GRPO's steps take.
POLICIES = {
    "grpo": ("grpo", ()),
    "taught_half": ("grpo", (_HALF, *_TAUGHT)),
    "grpo_half": ("grpo", (_HALF,)),
    "more_sft": ("sft", ("sft.steps=107",)),
    "dpo": ("dpo", ("dpo.steps=76",)),
    "not_told": ("grpo", ("policy.reads_culture=False",)),
}
SCORERS = {
    "untrained": ("rm.steps=1", "rm.learning_rate=0"),
    "shuffled": ("data.path={root}/shuffled_data", "rm.epochs=1"),
}


class Trials:
    def __init__(self, args: argparse.Namespace) -> None:
        self.root, self._args = args.workdir, args
        self.rm = args.reward_model or self.root / "main" / "rm"

    def config(self, *overrides: str) -> ConfigDict:
        given = [f"data.path=blend:{self._args.blend}", *overrides]
        given = [own.replace("{root}", str(self.root)) for own in given]
        return crisp_jax.load_config("everyday", given)

    def warm_start(self, seed: int) -> Path:
        workdir = self.root / f"sft_{seed}"
        if not (workdir / "sft" / "config.json").exists():
            crisp_jax.train_sft(self.config(f"seed={seed}"), workdir)
        return workdir / "sft"

    def train_policy(self, name: str, seed: int) -> None:
        stage, overrides = POLICIES[name]
        # Another seed, so that more SFT doesn't repeat the warm start's batches.
        config = self.config(f"seed={seed + 100 * (stage == 'sft')}", *overrides)
        config.stages, config.grpo.reward_model = (stage,), str(self.rm)
        if name == "not_told":
            config.stages = ("sft", stage)
        else:
            config.policy.model = str(self.warm_start(seed))
        crisp_jax.run_pipeline(config, self.root / f"{name}_{seed}")

    def train_scorer(self, name: str) -> None:
        if name == "shuffled":
            self._write_pairs("shuffled_data", self._with_shuffled_cultures())
        crisp_jax.train_reward_model(
            self.config(*SCORERS[name], "rm.eval_every=0"), self.root / name
        )

    def evaluate(self, name: str, policies: dict[str, Path], scorers: dict[str, Path]) -> None:
        """Evaluates those that are trained. Answers and scores are computed once for all calls."""
        config = self.config(f"eval.everyday.split={self._args.split}")
        config.eval.models, config.eval.reward_models = (
            tuple(f"{key}={path}" for key, path in own.items() if (path / "config.json").exists())
            for own in (policies, scorers)
        )
        workdir = self.root / f"{self._args.split}_{name.rpartition('_')[2]}"
        crisp_jax.evaluate(config, workdir)
        found = json.loads((workdir / "results.json").read_text())
        (self.root / f"{self._args.split}.{name}.json").write_text(json.dumps(found, indent=1))
        for key, value in found.items():
            if f"{key}.low" in found and ".culture." not in key:
                low, high = found[f"{key}.low"], found[f"{key}.high"]
                print(f"{name} {key} {value:.3f} ({low:.3f} to {high:.3f})", flush=True)

    def print_means(self, seeds: Sequence[int]) -> None:
        """Prints each policy's means over its seeds, and its differences on the same seeds."""
        values: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
        for seed in seeds:
            result = Result.load(self.root / f"{self._args.split}_{seed}/eval/everyday.json")
            for figure in result.figures:
                if figure.items and figure.key.endswith((".given", ".own_lead")):
                    clusters, own = zip(*figure.items.values(), strict=True)
                    values[figure.key][seed] = np.array(own)
        for key, by_seed in values.items():
            print(f"{key}, seeds {list(by_seed)}: {np.mean(list(by_seed.values())):.3f}")
            for other in (f"{name}.{key.partition('.')[2]}" for name in ("sft", "grpo")):
                if other != key and by_seed.keys() <= values.get(other, {}).keys():
                    gaps = [own - values[other][seed] for seed, own in by_seed.items()]
                    gap = mean(np.mean(gaps, 0), clusters)
                    print(f"  less {other}: {gap.value:.3f} ({gap.low:.3f} to {gap.high:.3f})")

    def _pairs(self) -> list[dict[str, Any]]:
        with (self.warm_start(0).parent / "blend/data/pairs.jsonl").open() as lines:
            return list(map(json.loads, lines))

    def _with_shuffled_cultures(self) -> list[dict[str, Any]]:
        """Each training question's cultures trade names among themselves."""
        rows = self._pairs()
        names = sorted({row["culture"] for row in rows})
        for row in rows:
            if row["split"] == "train":
                traded = random.Random(row["prompt"]).sample(names, len(names))
                row["culture"] = traded[names.index(row["culture"])]
        return rows

    def _write_pairs(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        (self.root / name / "pairs.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blend", required=True, help="the folder of BLEnD's annotations")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--reward-model", type=Path, help="one that the config has trained before")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--policies", nargs="*", choices=list(POLICIES), default=list(POLICIES))
    parser.add_argument("--controls", nargs="*", choices=list(SCORERS), default=list(SCORERS))
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    args = parser.parse_args()
    logging.basicConfig(level="WARNING")
    trials, root = Trials(args), args.workdir
    if not args.reward_model:
        crisp_jax.train_reward_model(trials.config(), root / "main")
    for name in args.controls:
        trials.train_scorer(name)
    if args.controls:
        controls = {name: root / name / "rm" for name in SCORERS}
        trials.evaluate("scorers", {}, controls | {"rm": trials.rm})
    for seed in args.seeds:
        policies = {"sft": trials.warm_start(seed)}
        trials.evaluate(f"best_of_n_{seed}", policies, {"rm": trials.rm})
        for name in args.policies:
            trials.train_policy(name, seed)
        for name, (stage, _) in POLICIES.items():
            policies[name] = root / f"{name}_{seed}" / {"grpo": "policy"}.get(stage, stage)
        trials.evaluate(f"policies_{seed}", policies, {})
    trials.print_means(args.seeds)


if __name__ == "__main__":
    main()
