#!/usr/bin/env bash
# scale.sh BIN DIR: what ten times the bytes, the tensors or the stored checkpoints costs.
set -euo pipefail
source bench/figures.sh
bin=$1

serve_scratch "$bin" "$2"
mkdir "$work/model"

# round_trip WHAT FACTOR SIZE TENSOR_SIZE
round_trip() {
  local result way
  result=$("$bin/ckpt" bench "$server_url" --only store --memory host --size "$3" --tensor-size "$4" \
    --repeat 1 --json)
  for way in save restore; do
    record "$1, $way $2" "$(jq ".bytes / 1e9 / .${way}_gb_per_s.median" <<<"$result")"
  done
  sync -f "$work"
}

push_many() {
  local step
  for ((step = 0; step < $1; ++step)); do
    echo "$step" >"$work/model/step"
    "$bin/ckpt" push "$work/model" "$server_url/many"
  done
}

restart() {
  kill_now server_pid
  start_server "$bin/ckptd" "$work" 127.0.0.1
  "$bin/ckpt" ls "$server_url/many"
}

printf '\x02\0\0\0\0\0\0\0{}' >"$work/model/model.safetensors"
for ((round = 0; round < ROUNDS; ++round)); do
  for factor in 1 10; do
    round_trip bytes $factor "$((400 * factor))MiB" 32MiB
    round_trip tensors $factor "$((20000 * factor))KiB" 1KiB
    record "checkpoints, save all $factor" "$(seconds push_many $((100 * factor)))"
    start=$EPOCHREALTIME
    restart >/dev/null
    record "checkpoints, restart and list $factor" "$(jq -n "$EPOCHREALTIME - $start")"
    "$bin/ckpt" rm "$server_url/many" --all >/dev/null
  done
done

echo
echo "Ten times 400 MiB, 20,000 tensors of 1 KiB, and 100 checkpoints, medians of $ROUNDS:"
for name in {bytes,tensors}", "{save,restore} "checkpoints, "{"save all","restart and list"}; do
  verdict "$name ($(printf '%.3g s to %.3g s' "$(median "$name 1")" "$(median "$name 10")"))" \
    "$(jq -n "$(median "$name 10") / $(median "$name 1")")" '<=' 11
done
$all_met
