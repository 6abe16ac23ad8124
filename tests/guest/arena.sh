#!/usr/bin/env bash
# Checks that an arena of the fake driver closes its Soft-RoCE devices. It needs the CUDA Toolkit.
set -euo pipefail
source tools/setup.sh
exec tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no \
  bazel-bin/tests/arena_test --gtest_filter='*AnyTransport'
