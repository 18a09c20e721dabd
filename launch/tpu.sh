#!/usr/bin/env bash
# Runs a crisp command on a Cloud TPU pod. docs/pods.md is the manual.
set -eo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=launch/common.sh
source "$here/common.sh"

usage() {
  cat <<'END'
usage: launch/tpu.sh ACTION --name NAME --zone ZONE --bucket gs://BUCKET [OPTION...] [-- ARGUMENT...]

Actions
  submit   run `crisp ARGUMENT...` on the pod, supervised from a small VM that this creates
  run      the same, supervised from this Linux machine, which must stay on
  status   print the pod's state and the supervisor's log
  logs     follow every worker's output
  stop     end the supervisor, and let the workers save and exit

The pod
  --accelerator TYPE       create it, such as v5litepod-64, and again whenever it is lost;
                           without this, NAME must exist already
  --runtime-version NAME   by default, the one for that TPU generation
  --spot                   spot capacity
  --queued                 a queued resource, which waits for capacity
  --slices N               N slices that train as one; implies --queued
  --release                delete the pod when the job ends or is stopped
  --project ID, --service-account EMAIL
  --create-flag FLAG       one more flag for gcloud's create, such as --reserved
  --ssh-flag FLAG          one more flag for gcloud's ssh, such as --internal-ip

The job
  --model NAME             copy this hub model into the bucket once, and read it from there
  --secret VARIABLE=NAME   set VARIABLE on the workers from Secret Manager
  --max-restarts N         after crashes and hangs; preemptions are not counted (10)
  --hang-seconds N         restart when no worker has printed for this long (1800)
  --grace-seconds N        how long a stopped worker may take to save (600)
  --poll-seconds N         between the supervisor's checks (60)
  --dry-run                print each gcloud command, and run none

--model, --secret, --create-flag and --ssh-flag may be repeated.
END
}

check_job() {
  ((${#arguments[@]})) || die "give crisp's arguments after --, such as: -- run --config NAME ..."
  [[ $runtime || ! $accelerator ]] || default_runtime "$accelerator" >/dev/null
  local word previous=''
  for word in "${arguments[@]}"; do
    [[ $previous == --workdir ]] && word=--workdir=$word
    case $word in
      --workdir=gs://*) ;;
      --workdir=/*) [[ ! $accelerator ]] || die "$word is lost with the pod. Give $bucket/runs/$name." ;;
      --workdir=*) die "$word is lost at a restart. Give $bucket/runs/$name." ;;
    esac
    previous=$word
  done
}

# Uploads the files that git tracks or would add, with the job's words.
upload_job() {
  local file
  printf '%s\0' crisp-job-1 "$@" >"$scratch/job.words"
  cd "$here/.."
  git ls-files -z --cached --others --exclude-standard >"$scratch/listed" ||
    die "$PWD is not a git checkout. Run \`git init\` there."
  while IFS= read -r -d '' file; do
    if [[ -e $file && ${file##*/} != .env* ]]; then printf '%s\0' "$file"; fi
  done <"$scratch/listed" >"$scratch/files"
  COPYFILE_DISABLE=1 tar -cf "$scratch/job.tar" --null -T "$scratch/files"
  tar -rf "$scratch/job.tar" -C "$scratch" job.words
  gzip -1 "$scratch/job.tar"
  cloud storage cp "$scratch/job.tar.gz" "$job/job.tar.gz"
}

has_supervisor() {
  local names
  names=$(cloud compute instances list "--zones=$zone" "${project[@]}" "--format=value(name)") ||
    die "gcloud can't list VMs. Check \`gcloud auth login\`, --project and --zone."
  grep -qx -- "$name-supervisor" <<<"$names"
}

create_supervisor() {
  cat >"$scratch/startup.sh" <<END
#!/bin/bash
export HOME=\${HOME:-/root}
cd && $(fetch_command) && bash crisp/$name/source/launch/supervise.sh crisp/$name/source/job.words
gcloud compute instances delete $name-supervisor$(printf ' %q' "${place[@]}") --quiet
END
  cloud compute instances create "$name-supervisor" "${place[@]}" "${account[@]}" \
    --machine-type=e2-medium --image-family=debian-12 --image-project=debian-cloud \
    --scopes=cloud-platform "--metadata-from-file=startup-script=$scratch/startup.sh"
}

action=$1
case $action in
  submit | run | status | logs | stop) shift ;;
  -h | --help) usage && exit ;;
  *) usage >&2 && exit 2 ;;
esac
parse_options "$@"
[[ $dry_run ]] || command -v gcloud >/dev/null || die "install the Google Cloud CLI (gcloud)."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

case $action in
  submit | run)
    check_job
    if has_supervisor; then die "$name is running already. Stop it, or give another --name."; fi
    upload_job "$@"
    if [[ $action == submit ]]; then
      create_supervisor
      [[ $dry_run ]] || say "Submitted. Follow $name with the actions status and logs."
    fi
    if [[ $action == run || $dry_run ]]; then "$BASH" "$here/supervise.sh" "$scratch/job.words"; fi
    ;;
  status)
    echo "$name: $(pod_state)"
    cloud storage cat "$job/supervisor.log" ||
      die "$job has no log yet. A supervisor takes a few minutes to start."
    ;;
  logs)
    on_workers "tail -n 100 -F crisp/$name/log" || die "the last logs are in $job/logs/."
    ;;
  stop)
    if has_supervisor || [[ $dry_run ]]; then
      cloud compute instances delete "$name-supervisor" "${place[@]}"
    fi
    state=$(pod_state)
    if [[ $state == ready || $dry_run ]]; then
      on_workers "$(worker_command stop)" || say "Not every worker could be stopped."
    fi
    if [[ $release && ($state != absent || $dry_run) ]]; then delete_pod; fi
    ;;
esac
