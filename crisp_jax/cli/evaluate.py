"""The commands that evaluate and report."""

import argparse
from typing import Any

import crisp_jax
from crisp_jax.cli.arguments import add_config_command, config_of
from data_gen.common.errors import InputError


def add_commands(subparsers: Any) -> None:
    parser = add_config_command(
        subparsers, "eval", "run benchmarks and analyses, then write the report", required=False
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="by default, all that have what they need"
    )
    parser.add_argument("--list", action="store_true", help="name the evaluations, and stop")
    parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and stop")
    parser.set_defaults(handler=_evaluate)

    help = "write one HTML page for a run, a sweep or several runs"
    parser = subparsers.add_parser("report", help=help, description=help)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="the first is the baseline")
    parser.add_argument("--output", metavar="FILE.html", help="by default, in the first workdir")
    parser.set_defaults(handler=_report)


def _evaluate(args: argparse.Namespace) -> None:
    from crisp_jax.parallel.hosts import is_leader
    from crisp_jax.report.terminal import beside_the_paper
    from crisp_jax.workflows.registry import evaluations
    from crisp_jax.workflows.reports import summary

    config = config_of(args) if args.config else None  # Its file may register evaluations.
    if args.list:
        for name, evaluation in evaluations().items():
            print(f"{name:<20}{evaluation.summary}")
        return
    if config is None or not args.workdir:
        raise InputError("Give --config and --workdir, as for training; or --list.")
    config.eval.names = tuple(args.names) or config.eval.names
    if args.dry_run:
        _count(config, args.workdir)
        return
    results = crisp_jax.evaluate(config, args.workdir)
    page = crisp_jax.write_report([args.workdir])
    if is_leader():
        print(summary(args.workdir) if results else "Nothing could be evaluated.")
        for result in results.values():
            if beside := beside_the_paper(result):
                print(f"\n{beside}\n")
        print(f"The report is {page}")


def _count(config: Any, workdir: str) -> None:
    from crisp_jax.evals.dry_run import ANSWER_TOKENS
    from crisp_jax.report.terminal import columns
    from crisp_jax.workflows.evaluation import count_evaluations

    counts, left_out = count_evaluations(config, workdir)
    rows = [["evaluation", "model", "calls", "tokens in", "tokens out", "dollars"]]
    for c in counts:
        cost = f"{c.cost_usd:.2f}" if c.is_endpoint else "local"
        rows.append([c.evaluation, c.model, *(f"{n:,}" for n in c[3:6]), cost])
    paid = [
        sum(own) for own in zip((0,) * 4, *(c[3:] for c in counts if c.is_endpoint), strict=True)
    ]
    rows.append(["all", "endpoints", *(f"{n:,}" for n in paid[:3]), f"{paid[3]:.2f}"])
    print(columns(rows))
    print(
        f"Estimates, for answers of {ANSWER_TOKENS} tokens, with no hidden thinking, re-ask, vote "
        "or stored reply. Dollars go by llm.input_price and llm.output_price.\nThe town and the "
        "encounters make more calls than this when the models act well."
    )
    for name, reason in left_out.items():
        print(f"{name} is left out. {reason}")


def _report(args: argparse.Namespace) -> None:
    print(f"The report is {crisp_jax.write_report(args.workdirs, args.output)}")
