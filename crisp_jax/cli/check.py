"""`crisp check`, which the launchers run before they create anything."""

import argparse
import functools
from typing import Any

from crisp_jax.cli.arguments import config_of


def add_commands(subparsers: Any, crisp: argparse.ArgumentParser) -> None:
    help = "check another command's config, data, models and fit, and train nothing"
    parser = subparsers.add_parser("check", help=help, description=help)
    parser.add_argument("--topology", help="the slice that it must fit, such as v5e-64")
    parser.add_argument("--slices", type=int, default=1, help="that train as one")
    parser.add_argument(
        "--model", action="append", default=[], help="of the hub's, that will be in the bucket"
    )
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    environment = {"JAX_PLATFORMS": "cpu", "CRISP_COORDINATOR": ""}
    handler = functools.partial(_check, crisp)
    parser.set_defaults(handler=handler, environment=environment, config=None)


def _check(crisp: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    words = args.command_line[args.command_line[:1] == ["--"] :]
    job = crisp.parse_args(words, argparse.Namespace(overrides=args.overrides))
    if job.overrides and not hasattr(job, "config"):
        crisp.error(f"{words[0]} has no config, so it can't take {job.overrides[0]}")
    if not (getattr(job, "config", None) and getattr(job, "workdir", None)):
        print("The arguments are sound. Nothing else is checked for this command.")
        return
    from crisp_jax.workflows.preflight import check_fit, check_inputs

    config = config_of(job)
    if words[0] != "sweep" and "sweep" in config:
        del config.unlock().sweep
    if words[0] == "eval":
        config.stages, config.eval.names = ("eval",), tuple(job.names) or config.eval.names
    elif getattr(job, "stage", None):
        config.stages = (job.stage,)
    check_inputs(config, job.workdir)
    print("The config, the data and the models are sound.")
    if args.topology and check_fit(config, args.topology, args.slices, args.model):
        print(f"By the estimate, they fit {args.topology}.")
