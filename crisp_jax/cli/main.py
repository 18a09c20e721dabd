"""The entry point. JAX and transformers load only once a command runs."""

import argparse
import functools
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import crisp_jax
from crisp_configs import split_overrides
from crisp_jax.cli import chat, evaluate, models, plan, sweep, train
from data_gen.common.errors import InputError
from data_gen.common.terminal import escape_unprintable, reader_may_leave

CRASH, USER_MISTAKE, PREEMPTED, INTERRUPTED = 1, 2, 75, 130


def make_parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a release adds a flag.
    strict: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = strict(prog="crisp", description="Cultural reward modelling and GRPO, in JAX.")
    parser.add_argument("--version", action="version", version=crisp_jax.__version__)
    subparsers = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=strict
    )
    for module in (train, sweep, plan, evaluate, models, chat):
        module.add_commands(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    escape_unprintable()
    parser = make_parser()
    overrides, rest = split_overrides(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(rest, argparse.Namespace(overrides=overrides))
    if overrides and not hasattr(args, "config"):
        parser.error(f"this command has no config, so it can't take {overrides[0]}")

    os.environ.update(getattr(args, "environment", {}))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from crisp_jax.parallel.hosts import Preempted, is_leader, leave_hosts, start_hosts

    status = CRASH
    try:
        start_hosts()
        _log_to_stderr(logging.INFO if is_leader() else logging.ERROR)
        with reader_may_leave():
            args.handler(args)
        status = 0
    except (InputError, Preempted) as error:
        print(f"crisp: {error}", file=sys.stderr)
        status = PREEMPTED if isinstance(error, Preempted) else USER_MISTAKE
    except KeyboardInterrupt:
        print("crisp: interrupted. The same command continues from the last save.", file=sys.stderr)
        status = INTERRUPTED
    finally:
        if status:
            leave_hosts(status)
    return status


def _log_to_stderr(level: int) -> None:
    for package in ("crisp_jax", "data_gen"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(level)
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax narrates each save.
