#!/usr/bin/env bash
# device_fault.sh TEST runs a test of rdma_test that breaks a device, in a guest of its own.
# After such a fault, Linux 6.1's Soft-RoCE may never return from rdma_destroy_id. Only a run in
# which the kernel reports that is made again.
set -euo pipefail
driver_hung=75

if [[ ${2:-} == --inside ]]; then
  bazel-bin/tests/guest/rdma_test "--gtest_filter=$1" &
  while kill -0 $! 2>/dev/null; do
    if (($(dmesg | grep -c cm_destroy_id_wait_timeout) > 0)); then exit $driver_hung; fi
    sleep 2
  done
  wait $!
  exit
fi

source tools/setup.sh
for _ in 1 2 3; do
  status=0
  tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no "$0" "$1" --inside ||
    status=$?
  ((status == driver_hung)) || break
  say "Soft-RoCE hung in the guest's kernel"
done
exit "$status"
