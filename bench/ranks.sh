#!/usr/bin/env bash
# ranks.sh BIN RANKS_BENCH DIR: 64 ranks save 250,000 tensors of 1 KiB.
set -euo pipefail
source tools/server.sh
source bench/figures.sh

work=$(mktemp -d -p "$3")
trap 'kill_now server_pid; rm -rf "$work"' EXIT
start_server "$1/ckptd" "$work" 127.0.0.1
for ((round = 0; round < ROUNDS; ++round)); do
  record seconds "$("$2" "$server_url/ranks-$round" 64 250000)"
done

echo
echo "250,000 tensors of 1 KiB from 64 ranks, on $(nproc) cores, median of $ROUNDS:"
verdict "seconds until durable" "$(median seconds)" '<' 10
$all_met
