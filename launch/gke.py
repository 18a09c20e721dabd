#!/usr/bin/env python3
"""Checks a crisp command, and prints the JobSet that runs it on GKE. Pipe it to kubectl apply."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import yaml

from crisp_jax.cli.main import main as crisp
from crisp_jax.parallel.chips import CHIPS_A_HOST, Topology
from data_gen.common.errors import InputError
from pods.job import NAME, SETTING, Mistake, bucket_url, check_arguments, count_from

_LONGEST_NAME = 63  # Of a pod, which is NAME-slice-SLICE-HOST-XXXXX.


def make_parser() -> argparse.ArgumentParser:
    usage = "launch/gke.py --name NAME --topology SLICE --image IMAGE --bucket gs://BUCKET -- ..."
    parser = argparse.ArgumentParser(usage=usage, description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--name", required=True, type=NAME)
    add("--topology", required=True, help="such as v5e-64 or tpu7x-128")
    add("--image", required=True, help="built from launch/Dockerfile")
    add("--bucket", required=True, type=bucket_url, help="holds models/ and compiled/")
    add("--slices", type=count_from(1), default=1, help="that train as one")
    add("--spot", action="store_true", help="run on spot nodes")
    add("--reservation", help="run on its nodes")
    add("--placement-policy", help="the node pool's workload policy, which TPU7x needs")
    add("--queue", help="Kueue's local queue")
    add("--service-account", default="crisp", help="Kubernetes', with access to the bucket (crisp)")
    add("--secret", default="crisp-tokens", help="whose keys become variables (crisp-tokens)")
    add("--env", action="append", default=[], type=SETTING, metavar="VARIABLE=VALUE")
    add("--max-restarts", type=count_from(0), default=100, help="preemptions count too (100)")
    add("--no-check", action="store_true", help="don't run `crisp check` first")
    add("arguments", nargs="*", metavar="ARGUMENT", help="crisp's own, after --")
    return parser


def render(args: argparse.Namespace) -> dict[str, Any]:
    """Fills in jobset.yaml, whose comments explain it."""
    target = Topology.named(args.topology, args.slices)
    hosts = target.chips // target.slices // CHIPS_A_HOST
    if (over := len(f"{args.name}-slice-{args.slices - 1}-{hosts - 1}-xxxxx") - _LONGEST_NAME) > 0:
        raise Mistake(f"--name is too long for the names of its pods. Take {over} letters off.")
    if target.chip.gke_name == "tpu7x" and hosts > 1 and not args.placement_policy:
        raise Mistake("give --placement-policy, the workload policy of the TPU7x node pool.")

    jobset = yaml.safe_load(Path(__file__).with_name("jobset.yaml").read_text())
    jobset["metadata"]["name"] = args.name
    if args.queue:
        jobset["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": args.queue}
    jobset["spec"]["failurePolicy"]["maxRestarts"] = args.max_restarts
    (slices,) = jobset["spec"]["replicatedJobs"]
    slices["replicas"] = args.slices
    slices["template"]["spec"] |= {"parallelism": hosts, "completions": hosts}

    pod = slices["template"]["spec"]["template"]["spec"]
    labels = {
        "gke-tpu-accelerator": target.chip.gke_name,
        "gke-tpu-topology": target.grid.partition(":")[2],
        "gke-spot": args.spot and "true",
        "reservation-name": args.reservation,
        "placement-policy-name": args.placement_policy,
    }
    pod["nodeSelector"] = {f"cloud.google.com/{key}": v for key, v in labels.items() if v}
    pod["serviceAccountName"] = args.service_account
    if args.spot:
        pod["tolerations"] = [{"key": "cloud.google.com/gke-spot", "operator": "Exists"}]

    (container,) = pod["containers"]
    env = {e["name"]: e["value"].replace("gs://BUCKET", args.bucket) for e in container["env"]}
    env |= {"CRISP_TPU": target.name} | dict(setting.split("=", 1) for setting in args.env)
    container["env"] = [{"name": name, "value": _literal(value)} for name, value in env.items()]
    container["envFrom"][0]["secretRef"]["name"] = args.secret
    container |= {"image": args.image, "args": list(map(_literal, args.arguments))}
    return jobset


def _literal(text: str) -> str:
    """Kubernetes would put a variable's value, which may be a key, in the place of $(NAME)."""
    return text.replace("$", "$$")


def main(words: list[str]) -> int:
    args = make_parser().parse_args(words)
    try:
        check_arguments(args.arguments, f"{args.bucket}/runs/{args.name}", has_disk=False)
        jobset = render(args)
    except (Mistake, InputError) as error:
        print(f"launch: {error}", file=sys.stderr)
        return 2
    if not args.no_check:
        os.environ["CRISP_MODEL_MIRROR"] = f"{args.bucket}/models"
        where = f"--topology={args.topology}", f"--slices={args.slices}"
        with contextlib.redirect_stdout(sys.stderr):
            if status := crisp(["check", *where, *args.arguments]):
                return status
    print(yaml.safe_dump(jobset, sort_keys=False), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
