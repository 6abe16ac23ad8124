#!/usr/bin/env bash
# In the guest: ckpt doctor, ckpt bench and the acceptance run, over Soft-RoCE. It reports as GoogleTest does.
set -euo pipefail
source tools/server.sh
ckpt=bazel-bin/client/cli/ckpt host=$CKPT_TEST_RDMA_ADDRESS
work=$(mktemp -d)
trap 'kill_now server_pid' EXIT

# expect NAME STATUS PATTERN... -- COMMAND...
expect() {
  local name=$1 wanted=$2 status=0 pattern patterns=()
  while [[ $3 != -- ]]; do
    patterns+=("$3")
    shift
  done
  "${@:4}" >"$work/out" 2>&1 || status=$?
  for pattern in "${patterns[@]}"; do grep -qE "$pattern" "$work/out" || status="no $pattern"; done
  if [[ $status != "$wanted" ]]; then
    cat "$work/out"
    echo "[  FAILED  ] Doctor.$name, with $status (0 ms)"
    exit 1
  fi
  echo "[       OK ] Doctor.$name"
}

# Root may lock any amount, unless it gives that right up.
cat >"$work/limited" <<'END'
#!/bin/sh
exec prlimit --memlock=65536 setpriv --bounding-set -ipc_lock "$@"
END
printf '#!/bin/sh\nexec %s bazel-bin/server/ckptd "$@"\n' "$work/limited" >"$work/limited-ckptd"
chmod +x "$work"/limited*

start_server bazel-bin/server/ckptd "$work/a" "$host" --lanes 2
expect FindsBothDevicesAndTriesThem 0 \
  "ok +rdma +rxe0 is active at $host: in software.*MTU 4096, with a RoCE v2 GID" \
  'ok +rdma +rxe1' 'ok +memlock' 'ok +rdma +16 MiB went each way' '^A save will take rdma, from host' \
  -- "$ckpt" doctor "$server_url" --transport rdma
expect KeepsToAChoiceOfDevicesAndNamesATypo 0 'note +rdma +rxe0 is left out' \
  'warning +rdma +CKPT_RDMA_DEVICES names rxe7' 'went each way.*by rxe1 to rxe1$' \
  -- env CKPT_RDMA_DEVICES=rxe1,rxe7 "$ckpt" doctor "$server_url" --transport rdma
expect BlamesAMemlockLimitOf64KiB 1 \
  'problem +memlock +the limit is 64 KiB, so rxe0 cannot register' 'fix: run "ulimit -l unlimited"' \
  'problem +rdma' 'ok +tcp' '^A save will take shm' \
  -- "$work/limited" "$ckpt" doctor "$server_url"
expect BenchMeasuresGpuMemoryDirectAndStaged 0 'GPU memory over rdma, rxe' \
  '^link, direct, out +[0-9]' '^link, direct, back +[0-9]' '^link, staged, out +[0-9]' '^link, staged, back +[0-9]' \
  -- bazel-bin/tests/guest/ckpt_on_fake_gpu bench "$server_url" --transport rdma --only link --size 1MiB --repeat 1
expect AcceptanceIsIncompleteWithoutAGpu 5 '^rdma +host +direct' '^tcp +host' '^INCOMPLETE' \
  -- env CKPT_ACCEPT_MIB=1 "CKPT_ACCEPT_REPORT=$work/report" \
  tests/hardware/run.sh "$ckpt" bazel-bin/tests/hardware/accept "$server_url"
expect AcceptanceFailsAPathThatItCannotTry 1 '^dma-buf +FAILED' \
  -- bazel-bin/tests/hardware/accept "$server_url" 1 dma-buf
kill_now server_pid

start_server "$work/limited-ckptd" "$work/b" "$host" --lanes 2
expect BlamesTheServersMemlockLimit 1 "problem +memlock +the server's limit is 64 KiB" 'ok +tcp' \
  -- "$ckpt" doctor "$server_url"
echo "[  PASSED  ] ckpt doctor."
