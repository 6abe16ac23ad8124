#!/usr/bin/env bash
# load.sh BIN RANKS_BENCH DIR: 2,048 ranks save 4 GiB through 8 lanes, while another job restores.
set -euo pipefail
source bench/figures.sh

lanes=8 metadata_mib=256
ulimit -n "$(ulimit -Hn)"
serve_scratch "$1" "$3" --lanes $lanes --metadata-memory ${metadata_mib}MiB
make_model "$work/model.safetensors" 256
"$1/ckpt" push "$work/model.safetensors" "$server_url/model" >/dev/null

restore_until_done() {
  until [[ -e $work/done ]]; do
    seconds "$1" pull "$server_url/model" "$work/pulled" --transport tcp
    cmp "$work/model.safetensors" "$work/pulled/model.safetensors"
    rm -r "$work/pulled"
  done
}
restore_until_done "$1/ckpt" >"$work/restores" &
helper_pid=$!
for ((round = 0; round < ROUNDS; ++round)); do
  record seconds "$("$2" "$server_url/ranks" 2048 32768 128 tcp)"
  "$1/ckpt" verify "$server_url/ranks" >/dev/null
  "$1/ckpt" rm "$server_url/ranks" --all >/dev/null
done
touch "$work/done"
wait "$helper_pid"
helper_pid=

echo
echo "2,048 ranks, each with 16 tensors of 128 KiB, through $lanes lanes, on $(nproc) cores:"
echo "  seconds until durable, median of $ROUNDS: $(median seconds)"
jq -rs '"  restores of 256 MiB meanwhile: \(length), the slowest in \(max * 10 | round / 10) s"' "$work/restores"
verdict "ckptd's peak memory in MiB" "$(awk '/^VmHWM/ { print $2 / 1024 }' "/proc/$server_pid/status")" \
  '<=' $((16 * lanes + metadata_mib))
$all_met
