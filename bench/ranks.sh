#!/usr/bin/env bash
# ranks.sh BIN RANKS_BENCH DIR: 64 ranks save 250,000 tensors of 1 KiB.
set -euo pipefail
source bench/figures.sh

serve_scratch "$1" "$3"
for ((round = 0; round < ROUNDS; ++round)); do
  record seconds "$("$2" "$server_url/ranks-$round" 64 250000)"
done

echo
echo "250,000 tensors of 1 KiB from 64 ranks, on $(nproc) cores, median of $ROUNDS:"
verdict "seconds until durable" "$(median seconds)" '<' 10
$all_met
