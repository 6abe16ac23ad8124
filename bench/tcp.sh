#!/usr/bin/env bash
# tcp.sh BIN DIR [MIB]: host memory to DIR's disk and back over loopback, beside fio and iperf3.
# The rounds take turns, so that a disk whose speed drifts treats all alike.
set -euo pipefail
source bench/figures.sh
bin=$1 mib=${3:-4096}

serve_scratch "$bin" "$2"
port=$(free_port)
iperf3 --server --bind 127.0.0.1 --port "$port" --forceflush >"$work/iperf.log" 2>&1 &
helper_pid=$!
await_line listening "$work/iperf.log" "$helper_pid"

engine=io_uring
grep -q 'using threads' "$work/ckptd.log" && engine=libaio

# Like a save, the write goes to a new, preallocated file and ends with a sync.
run_fio() {
  fio --name=baseline --filename="$work/fio" --size="${mib}M" --rw="$1" --direct=1 --bs=4M \
    --ioengine=$engine --iodepth=16 --end_fsync=1 --output-format=json |
    jq ".jobs[0].$1.bw_bytes / 1e9"
}

for ((round = 0; round < ROUNDS; ++round)); do
  record "fio write" "$(run_fio write)"
  record "fio read" "$(run_fio read)"
  rm "$work/fio"
  sync -f "$work"
  record_ckpt "$bin/ckpt" "$server_url" tcp "$mib"
  record iperf3 "$(iperf3 --client 127.0.0.1 --port "$port" --time 2 --json |
    jq '.end.sum_received.bits_per_second / 8e9')"
  sync -f "$work"
done

echo "$mib MiB over tcp, on $(nproc) cores, medians of $ROUNDS:"
show "fio write" "durable save" "fio read" iperf3 restore
compare "durable save" "fio write" 0.85
compare restore "$(jq -rn "if $(median "fio read") < $(median iperf3) then \"fio read\" else \"iperf3\" end")" 0.7
$all_met
