#!/usr/bin/env bash
# Runs a crisp command on a Cloud TPU pod. docs/pods.md is the manual.
exec python3 -B "$(dirname "$0")/tpu.py" "$@"
