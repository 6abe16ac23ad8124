#!/usr/bin/env bash
# rdma.sh BIN DIR ADDRESS MIB: saves and restores through this machine's own RDMA device at ADDRESS,
# beside perftest moving as many bytes in messages of a slot's size.
set -euo pipefail
source bench/figures.sh
bin=$1 address=$3 mib=$4

work=$(mktemp -d -p "$2")
trap 'kill_now server_pid perftest_pid; rm -rf "$work"' EXIT
start_server "$bin/ckptd" "$work" "$address"

record_perftest() {
  local flags=(--rdma_cm --size 4194304 --iters $((mib / 4)) --tx-depth 16 --report_gbits -F
    --port "$(free_port)")
  stdbuf -oL "$1" "${flags[@]}" >"$work/perftest.log" 2>&1 &
  perftest_pid=$!
  await_line 'Waiting for client' "$work/perftest.log" "$perftest_pid"
  sleep 1 # It says so just before it listens.
  record "$1" "$("$1" "${flags[@]}" "$address" | awk '$1 == 4194304 { print $4 / 8 }')"
  kill_now perftest_pid
}

for ((round = 0; round < ROUNDS; ++round)); do
  record_perftest ib_write_bw
  record_perftest ib_read_bw
  record_ckpt "$bin/ckpt" "$server_url" rdma "$mib"
done

echo "$mib MiB over rdma, medians of $ROUNDS:"
show ib_write_bw "durable save" ib_read_bw restore
compare "durable save" ib_write_bw 0.85
compare restore ib_read_bw 0.85
$all_met
