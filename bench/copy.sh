#!/usr/bin/env bash
# copy.sh BIN DIR [MIB]: ckpt cp as a whole process, from a server on the disk that holds DIR to one
# on tmpfs and back, beside a restore from the source and a durable save to the destination.
set -euo pipefail
source bench/figures.sh
bin=$1 mib=${3:-4096}

work=$(mktemp -d -p "$2") memory=$(mktemp -d -p /dev/shm)
trap 'kill_now server_pid helper_pid; rm -rf "$work" "$memory"' EXIT
declare -A urls
start_server "$bin/ckptd" "$memory" 127.0.0.1
# shellcheck disable=SC2034 # For the trap.
urls[tmpfs]=$server_url helper_pid=$server_pid
start_server "$bin/ckptd" "$work" 127.0.0.1 --cache-size 0
urls[disk]=$server_url
make_model "$work/model.safetensors" "$mib"
"$bin/ckpt" push "$work/model.safetensors" "${urls[disk]}/copy" >/dev/null
rm "$work/model.safetensors"

# record_copy FROM TO moves the run.
record_copy() {
  record "cp to $2" "$(jq -n "$mib * 1048576 / 1e9 / $(seconds "$bin/ckpt" cp "${urls[$1]}/copy" "${urls[$2]}/copy")")"
  "$bin/ckpt" rm "${urls[$1]}/copy" --all >/dev/null
}

for ((round = 0; round < ROUNDS; ++round)); do
  for side in disk tmpfs; do
    result=$("$bin/ckpt" bench "${urls[$side]}" --only store --memory host --size "${mib}MiB" --repeat 1 --json)
    record "save to $side" "$(jq .save_gb_per_s.median <<<"$result")"
    record "restore from $side" "$(jq .restore_gb_per_s.median <<<"$result")"
  done
  record_copy disk tmpfs
  record_copy tmpfs disk
done

# judge FROM TO
judge() {
  local slower="restore from $1"
  jq -en "$(median "$slower") < $(median "save to $2")" >/dev/null || slower="save to $2"
  show "restore from $1" "save to $2" "cp to $2"
  compare "cp to $2" "$slower" 0.85
}

echo
echo "Copying $mib MiB, on $(nproc) cores, medians of $ROUNDS:"
judge disk tmpfs
judge tmpfs disk
$all_met
