"""Times crisp-jax, TRL and Tunix on the same work, and checks that they compute the same.

    python benchmarks/peers.py --json peers.json    the full comparison
    python benchmarks/peers.py --tiny               shows that all runs and agrees, and no more

docs/performance.md gives the method. Exits with 1 if a system fails or disagrees.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from peer_runs import processes
from peer_runs.compare import compare, report, turns
from peer_runs.job import Job
from peer_runs.work import OURS, TINY, TRL, TUNIX, WORKS, Shape


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=WORKS, default=WORKS, metavar="ROW", help=", ".join(WORKS))
    add("--peers", nargs="*", choices=(TRL, TUNIX), default=(TRL, TUNIX), help="default: both")
    add("--repeats", type=int, default=2, help="processes for each system and row (default: 2)")
    add("--steps", type=int, default=2, help="steady steps in each, after the first (default: 2)")
    add("--device", choices=("cpu", "gpu", "tpu"), help="default: an accelerator, if there is one")
    add("--json", type=Path, metavar="FILE", help="also write the rows here, each as it ends")
    venv = Path.home() / ".cache" / "crisp-jax" / "tunix-venv"
    add("--tunix-venv", type=Path, default=venv, metavar="DIR", help="made if it is missing")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--layers", type=int, default=Shape().layers, help="use only the model's first layers")
    size("--tiny", action="store_true", help="a tiny random model, and a tenth of the lengths")
    args = parser.parse_args()

    args.device = args.device or processes.find_device()
    args.peers = [peer for peer in args.peers if peer != TRL or args.device != "tpu"]
    if min(args.repeats, args.steps) < 1:
        parser.error("--repeats and --steps must be 1 or more")
    if not 1 <= args.layers <= Shape().layers:
        parser.error(f"--layers must be from 1 to {Shape().layers}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, and {args.json} doesn't")
    if TRL in args.peers and not importlib.util.find_spec("trl"):
        parser.error("TRL is missing. Run `pip install -e '.[test]'`, or give --peers tunix")
    return args


def measure(job: Job, pythons: dict[str, str], repeats: int) -> dict[str, Any]:
    """One row. A system that fails is not tried again, and the others go on."""
    results: dict[str, list[Any]] = {name: [] for name in job.work.systems if name in pythons}
    failures = {}
    for system in turns(list(results), repeats):
        if system not in failures:
            print(f"{job.work.name}: {system}", file=sys.stderr, flush=True)
            try:
                results[system].append(processes.run(system, pythons[system], job))
            except processes.RunError as error:
                failures[system] = str(error)
    return compare(job, results, failures)


def main() -> int:
    args = parse_arguments()
    works = [WORKS[name].shortened() if args.tiny else WORKS[name] for name in args.rows]
    pythons = dict.fromkeys([OURS, *args.peers], sys.executable)
    if TUNIX in pythons and any(TUNIX in work.systems for work in works):
        pythons[TUNIX] = processes.tunix_python(args.tunix_venv, args.device)
    base, rows = TINY if args.tiny else Shape(layers=args.layers), []
    with tempfile.TemporaryDirectory() as models:
        for work in works:
            shape = dataclasses.replace(base, vocab_size=work.vocab_size or base.vocab_size)
            folder = Path(models) / str(shape.vocab_size)
            job = Job(work, shape, str(folder), args.steps + 1, args.device, args.tiny)
            if not folder.exists():
                processes.write_models(job)
            rows.append(measure(job, pythons, args.repeats))
            if args.json:
                args.json.write_text(json.dumps(rows, indent=2) + "\n")
    print(report(rows))
    return int(any(row["failures"] or row["agrees"] is False for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except processes.RunError as error:
        sys.exit(f"Could not install Tunix or write the models: {error}")
