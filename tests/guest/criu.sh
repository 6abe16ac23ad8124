#!/usr/bin/env bash
# Dumps a suspended job of the fake driver with CRIU, and starts two copies from the image, one after
# the other. It needs the CUDA Toolkit.
set -euo pipefail
source tools/setup.sh
[[ ${1:-} == --inside ]] || exec tools/guest/run.sh "$0" --inside

exec 2> >(cat >&2) # Or there would be progress bars.
built=$PWD/bazel-bin
cd "$TMPDIR"
mkdir bin lib fake store image
cp "$built/client/cli/ckpt" "$built/server/ckptd" "$built/tests/preload/job" bin/
cp "$built"/{client/libckpt.so.1,client/preload/libckpt_run.so,tests/support/cuda/libcuda.so.1} lib/
for folder in /tmp /run; do mount -t tmpfs none $folder; done # CRIU writes there.
export PATH=$PWD/bin:$PATH LD_LIBRARY_PATH=$PWD/lib FAKE_CUDA=$PWD/fake
url=ckpt://127.0.0.1/replicas

# It has checked its memory since.
await_rounds() {
  local rounds=fake/$pid/rounds1
  rm -f "$rounds"
  for _ in $(seq 600); do
    [[ $(stat -c %s "$rounds" 2>/dev/null) -lt 2 ]] || return 0
    sleep 0.1
  done
  die "the job does not run: $(<log)"
}

ckptd --data-dir store --listen 127.0.0.1 2>/dev/null &
setsid ckpt run -- job </dev/null >log 2>&1 3>&- &
pid=$!
await_rounds
ckpt suspend "$pid" "$url"
criu dump --tree "$pid" --images-dir image --log-file dump.log || die "$(tail -n 30 image/dump.log)"
wait "$pid" || true

for copy in first second; do
  echo 2 >"fake/$pid/state" # The real driver keeps this in the process.
  [[ ! -e fake/$pid/gpu0 ]] || mv "fake/$pid/gpu0" "fake/$pid/host0"
  criu restore --restore-detached --images-dir image --log-file restore.log ||
    die "$(tail -n 30 image/restore.log)"
  ckpt resume "$pid" --keep
  await_rounds
  echo "PASSED the $copy copy runs"
  kill "$pid"
  while [[ -e /proc/$pid ]]; do sleep 0.1; done
done
