#!/usr/bin/env bash
# One TPU host's part of a job. Launchers of any release call it by this name, over ssh.
exec python3 -B "$(dirname "$0")/tpu.py" worker "$@"
