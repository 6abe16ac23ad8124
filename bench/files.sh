#!/usr/bin/env bash
# files.sh BIN DIR [MIB]: ckpt push and pull as whole processes, beside dd making the same copy with
# O_DIRECT; then how often 8 simultaneous pulls make the server read its disk.
set -euo pipefail
source bench/figures.sh
bin=$1 mib=${3:-2048}

serve_scratch "$bin" "$2"
model=$work/model.safetensors url=$server_url/files
make_model "$model" "$mib"

# record_cold NAME COMMAND...
record_cold() {
  sync -f "$work"
  dd if="$model" iflag=nocache count=0 status=none
  record "$1" "$(jq -n "$mib * 1048576 / 1e9 / $(seconds "${@:2}")")"
}

for ((round = 0; round < ROUNDS; ++round)); do
  record_cold dd dd if="$model" of="$work/copy" bs=16M iflag=direct oflag=direct conv=fsync status=none
  rm "$work/copy"
  record_cold push "$bin/ckpt" push "$model" "$url"
  record_cold pull "$bin/ckpt" pull "$url" "$work/copy"
  cmp "$model" "$work/copy/model.safetensors"
  rm -r "$work/copy"
  "$bin/ckpt" rm "$url" --all >/dev/null
done

bytes_read() { sed -n 's/^read_bytes: //p' "/proc/$server_pid/io"; }
"$bin/ckpt" push "$model" "$url" >/dev/null
before=$(bytes_read)
seq 8 | xargs -P 8 -I N "$bin/ckpt" pull "$url" "$work/reader-N" >/dev/null

echo
echo "A model of $mib MiB, on $(nproc) cores, medians of $ROUNDS:"
show dd push pull
compare push dd 0.85
compare pull dd 0.85
verdict "times that 8 readers read the disk" "$(jq -n "($(bytes_read) - $before) / $mib / 1048576")" '<=' 1.5
$all_met
