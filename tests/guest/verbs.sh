#!/usr/bin/env bash
# Runs the tests that need verbs and break no device, in one Soft-RoCE guest. With --more it runs the
# slow ones in place of the others.
set -euo pipefail
source tools/setup.sh
if [[ ${1:-} != --inside ]]; then
  exec tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no "$0" --inside "$@"
fi
slow='Rdma/PathSuite.*/0:Registration.ALargeState*:Registration.NoneIsLeftBy*'
slow+=':Rdma/PathSuite.SavesAStridedView*:Rdma/PathSuite.GoesStraightToEachNode*:Registration.AcceptancePasses*'
[[ ${2:-} != --more ]] || exec bazel-bin/tests/guest/rdma_test "--gtest_filter=$slow"
tests/guest/doctor.sh
bazel-bin/tests/guest/rdma_test "--gtest_filter=-$slow:TwoNics.OneCarriesOnWhenTheOtherFails:LinkDown.*:Routed.*"
