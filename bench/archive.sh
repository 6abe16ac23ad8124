#!/usr/bin/env bash
# archive.sh BIN DIR: archiving to S3 and bringing back, beside plain rclone; saves meanwhile; and what
# a mostly frozen checkpoint uploads. MinIO serves S3 on loopback, from /dev/shm.
set -euo pipefail
source bench/figures.sh
bin=$1 mib=3200

work=$(mktemp -d -p "$2")
memory=$(mktemp -d -p /dev/shm)
trap 'kill_now server_pid minio_pid; rm -rf "$work" "$memory"' EXIT
export XDG_STATE_HOME=$work/state

# MinIO would keep what is deleted for minutes.
empty_bucket() {
  kill_now server_pid minio_pid
  rm -rf "$memory/minio"
  start_minio "$memory"
}

# serve DIR [FLAG...] replaces the server with an empty one, and waits until it has read its archive.
serve() {
  kill_now server_pid
  rm -rf "$work/server" "$memory/server"
  start_server "$bin/ckptd" "$1/server" 127.0.0.1 "${@:2}"
  log=$1/server/ckptd.log
  "$bin/ckpt" ls "$server_url" >/dev/null
}
logged() { await_line "$1" "$log" "$server_pid"; }
# record_copy NAME COMMAND...
record_copy() { record "$1" "$(jq -n "$mib * 0.001048576 / $(seconds "${@:2}")")"; }
download() { rclone copy s3:bucket/ckptd/packs "$work/plain" && sync "$work"/plain/*; }
uploaded() { rclone size --json s3:bucket/ckptd | jq .bytes; }

model=$memory/model.safetensors
make_model "$model" "$mib"
for ((round = 0; round < ROUNDS; ++round)); do
  empty_bucket
  serve "$work" --archive s3:bucket/ckptd
  "$bin/ckpt" push "$model" "$server_url/run@1" >/dev/null
  record_copy archiving logged 'step 1 .* is in the archive'
  record_copy "rclone up" rclone copy "$work/server/store/packs" s3:bucket/plain

  serve "$work" --archive s3:bucket/ckptd
  "$bin/ckpt" verify "$server_url/run@1" >/dev/null &
  record_copy "bringing back" logged 'step 1 .* is back from the archive'
  wait $!
  record_copy "rclone down" download
  rm -r "$work/plain"
done
echo
echo "$mib MiB between the disk and S3 with $(rclone version | head -n 1), medians of $ROUNDS:"
show archiving "rclone up" "bringing back" "rclone down"
compare archiving "rclone up" 0.9
compare "bringing back" "rclone down" 0.9

before=$(uploaded)
head -c 32M /dev/urandom | dd of="$model" bs=64K seek=1 conv=notrunc status=none
"$bin/ckpt" push "$model" "$server_url/run@2" >/dev/null
logged 'step 2 .* is in the archive'
verdict "with 99% frozen, the share that is uploaded" "$(jq -n "$(uploaded) / $before - 1")" '<=' 0.02

record_save() {
  record "$1" "$("$bin/ckpt" bench "$server_url" --only store --memory host --size 512MiB --repeat 3 --json |
    jq .save_gb_per_s.median)"
}
for ((round = 0; round < ROUNDS; ++round)); do
  empty_bucket
  # It stands for another host, whose cores the saves would not share.
  chrt --all-tasks --idle --pid 0 "$minio_pid"
  serve "$memory"
  "$bin/ckpt" push "$model" "$server_url/run@1" >/dev/null
  record_save "saves alone"
  serve "$memory" --archive s3:bucket/ckptd
  "$bin/ckpt" push "$model" "$server_url/run@1" >/dev/null
  record_save "saves meanwhile"
  if grep -q 'is in the archive' "$log"; then
    echo "the upload ended before the saves did" >&2
    exit 1
  fi
done
echo "Saves to tmpfs, while a checkpoint is being archived:"
show "saves alone" "saves meanwhile"
compare "saves meanwhile" "saves alone" 0.9
$all_met
