"""`crisp plan`."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

import crisp_jax
from crisp_jax.cli.arguments import add_config_command, config_of

if TYPE_CHECKING:
    from crisp_jax.workflows.planning.plan import Plan

_GIB = 1 << 30


def add_commands(subparsers: Any) -> None:
    help = "say whether a config fits a TPU slice, with no TPU at hand"
    parser = add_config_command(subparsers, "plan", help, workdir=False)
    parser.add_argument("--topology", required=True, help="such as v5e-64, v5p-128, v6e-16, v4-32")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--estimate", action="store_true", help="skip the compiler: quick, rough")
    parser.add_argument(
        "--mean-response-length",
        type=int,
        default=0,
        metavar="TOKENS",
        help="time long-tailed responses of this mean (default: all at their limit)",
    )
    # A plan is made on the CPU, even on a machine whose TPU is in use.
    parser.set_defaults(handler=_plan, environment={"JAX_PLATFORMS": "cpu"})


def _plan(args: argparse.Namespace) -> None:
    plan = crisp_jax.plan_run(
        config_of(args),
        args.topology,
        estimate=args.estimate,
        mean_response_length=args.mean_response_length,
    )
    print(json.dumps(dataclasses.asdict(plan), indent=2) if args.json else describe(plan))


def describe(plan: "Plan") -> str:
    lines = [
        f"{'step':<14}{'GiB a chip':>12}{'resident':>10}{'FLOPs':>11}{'seconds, estimate':>20}"
        "  of which"
    ]
    lines += [
        f"{step.name:<14}{step.bytes_per_chip / _GIB:>12.2f}{step.resident_bytes / _GIB:>10.2f}"
        f"{step.flops:>11.2e}{step.estimated_seconds:>20.3g}  {_shares(step.seconds_by_part)}"
        for step in plan.steps
    ]
    grpo = {s.name.split()[1]: s.estimated_seconds for s in plan.steps if s.name.startswith("grpo")}
    if grpo:
        lines.append(
            f"A GRPO step: {sum(grpo.values()):.3g} seconds. {_shares(grpo).capitalize()}."
        )
    lines.append(
        f"{'Fits' if plan.fits else 'Does not fit'} {plan.topology}: "
        f"{plan.bytes_per_chip / _GIB:.2f} of {plan.capacity_bytes / _GIB:.2f} GiB a chip."
    )
    if plan.source == "estimate":
        lines.append(
            "Memory is an estimate from shapes. For the compiler's figures, leave out --estimate "
            'and install libtpu. In crisp-jax\'s folder, run: pip install ".[tpu]"'
        )
    lines.append("Seconds are a roofline estimate, with no time for the network: a lower bound.")
    if plan.overrides:
        lines.append(f"It fits with: {' '.join(plan.overrides)}")
    elif not plan.fits:
        lines.append("No layout of this slice fits. Take a larger one, or shorter responses.")
    return "\n".join(lines)


def _shares(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {own / sum(seconds.values()):.0%}" for name, own in seconds.items())
