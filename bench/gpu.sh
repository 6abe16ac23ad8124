#!/usr/bin/env bash
# gpu.sh BIN GPU_BENCH DIR [GIB]: the hash kernel; then GPU tensors saved, and restored and
# checked by a fresh process after the server has been killed.
set -euo pipefail
source bench/figures.sh
bin=$1 gpu_bench=$2 gib=${4:-16}

serve_scratch "$bin" "$3"

hash=$("$gpu_bench" hash)
seed=$RANDOM
save=$("$gpu_bench" save "$server_url/gpu" "$gib" "$seed")
kill_now server_pid
start_server "$bin/ckptd" "$work" 127.0.0.1
restore=$("$gpu_bench" restore "$server_url/gpu" "$gib" "$seed")

echo
echo "On the $(jq -r .gpu <<<"$hash"), $gib GiB in $(jq .tensors <<<"$save") tensors, restored bit-exact:"
record "durable save" "$(jq .gb_per_s <<<"$save")"
record restore "$(jq .gb_per_s <<<"$restore")"
show "durable save" restore
verdict "host memory growth, save, MiB" "$(jq .host_growth_mib <<<"$save")" '<' 512
verdict "host memory growth, restore, MiB" "$(jq .host_growth_mib <<<"$restore")" '<' 512
verdict "hash kernel, GB/s" "$(jq .gb_per_s <<<"$hash")" '>=' 1000
echo "  hash kernel from an odd address, GB/s: $(jq .unaligned_gb_per_s <<<"$hash")"
$all_met
