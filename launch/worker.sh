#!/usr/bin/env bash
# One TPU host's part of a job. The supervisor calls it over ssh, from ~/crisp/NAME/source.
set -eo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=launch/common.sh
source source/launch/common.sh
load_job source/job.words
home=$PWD
export PATH=$home/venv/bin:$HOME/.local/bin:$PATH

# The job holds this lock while it lives, which a process id can't show after a reboot.
is_running() { ! flock -n -s "$home/lock" true; }

upload_log() {
  [[ ! -e log ]] || gcloud storage cp log "$job/logs/$HOSTNAME.log" --quiet >/dev/null 2>&1 || true
}

export_secrets() {
  local secret value
  for secret in "${secrets[@]}"; do
    value=$(gcloud secrets versions access latest "--secret=${secret#*=}" "${project[@]}") ||
      die "the secret ${secret#*=} can't be read. Give this pod's service account access to it."
    export "${secret%%=*}=$value"
  done
}

install() {
  command -v uv >/dev/null || python3 -m pip install --quiet --user uv
  [[ -x venv/bin/python ]] || uv venv --quiet --python 3.11 venv
  uv pip install --quiet --python venv/bin/python --constraint source/launch/constraints.txt \
    --editable './source[tpu,wandb]'
}

# config.json goes last, so that a staged model that has one is whole.
stage() {
  local model target file
  export_secrets
  for model in "${models[@]}"; do
    target=$bucket/models/$model
    gcloud storage ls "$target/config.json" >/dev/null 2>&1 && continue
    hf download "$model" --local-dir download >/dev/null
    for file in download/*.{safetensors,json,jinja,model,txt}; do
      if [[ -e $file && $file != download/config.json ]]; then
        gcloud storage cp "$file" "$target/${file##*/}"
      fi
    done
    gcloud storage cp download/config.json "$target/config.json"
    rm -r download
  done
}

train() {
  trap 'echo $? >"$home/exit"' EXIT
  trap : TERM # A shutdown signals every process: this one stays to record the status.
  say "Starting on $HOSTNAME."
  export_secrets
  export CRISP_COORDINATOR=auto PYTHONUNBUFFERED=1
  export CRISP_MODEL_MIRROR=$bucket/models JAX_COMPILATION_CACHE_DIR=$bucket/compiled
  cd source
  (echo "$BASHPID" >"$home/pid" && exec crisp "${arguments[@]}")
}

# Sends SIGTERM, and SIGKILL once $1 seconds have passed.
end_job() {
  if is_running; then
    kill -TERM "$(cat pid)" || true
    flock -w "$1" -s lock true || kill -KILL "$(cat pid)" || true
    flock -w 60 -s lock true
  fi
}

case $1 in
  install | stage | train) "$1" ;;
  start)
    end_job "$grace_seconds"
    rm -f exit pid
    touch log
    exec 9>lock
    flock 9
    setsid nohup bash source/launch/worker.sh train >>log 2>&1 </dev/null &
    ;;
  status)
    state=running
    is_running || state=$(cat exit 2>/dev/null || echo gone)
    upload_log
    echo "crisp-status $state $(($(date +%s) - $(stat -c %Y log)))"
    ;;
  stop) end_job "$grace_seconds" && upload_log ;;
  kill) end_job $((grace_seconds < 30 ? grace_seconds : 30)) && upload_log ;;
  *) die "unknown action $1." ;;
esac
