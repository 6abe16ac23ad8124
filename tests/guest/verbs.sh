#!/usr/bin/env bash
# Runs the tests that need verbs and break no device, in one Soft-RoCE guest.
set -euo pipefail
source tools/setup.sh
if [[ ${1:-} != --inside ]]; then
  exec tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no "$0" --inside
fi
tests/guest/doctor.sh
bazel-bin/tests/guest/rdma_test '--gtest_filter=-TwoNics.OneCarriesOnWhenTheOtherFails:LinkDown.*:Routed.*'
