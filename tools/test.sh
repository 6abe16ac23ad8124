#!/usr/bin/env bash
# Runs the C++ and Python tests here, and those in the Soft-RoCE guest, and ends with their count.
set -euo pipefail
source tools/setup.sh
set_up_build
set_up_fake_driver
set_up_guest

passed=0 failed=0
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# Counts the cases in a log of GoogleTest or pytest. A failure that no case owns up to, such as a
# crash, counts as one.
count() {
  local status=$1 good bad
  good=$(grep -acE '^(\[       OK \]|PASSED )' "$log" || true)
  bad=$(grep -acE '^(\[  FAILED  \].* ms\)$|FAILED |ERROR )' "$log" || true)
  ((bad > 0 || (status == 0 && good > 0))) || bad=1
  passed=$((passed + good)) failed=$((failed + bad))
}

status=0
run_bazel test //... --keep_going || status=$?
for target in $("${bazel[@]}" query "${bazel_flags[@]}" 'tests(//...)' 2>/dev/null); do
  target=${target#//}
  cat "bazel-testlogs/${target/://}/test.log" >>"$log" || status=1
done
count "$status"
grep -a '^skipped: ' "$log" | sort | uniq -c || true

say "running the Python tests, against the installed wheel"
./dev package
set_up_python all
install_wheel
status=0
pytest -q -rpfEs --color=no >"$log" 2>&1 || status=$?
grep -av '^PASSED ' "$log" || true
count "$status"

say "running the tests that need verbs, in the Soft-RoCE guest"
status=0
verbs_tests="bazel-bin/tests/rdma_test"
! have_cuda || verbs_tests+=" && bazel-bin/tests/arena_test --gtest_filter='*AnyTransport'"
tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no sh -c "$verbs_tests" \
  >"$log" 2>&1 || status=$?
if ((status == 0)); then grep -a PASSED "$log"; else cat "$log"; fi
count "$status"

echo "$passed passed, $failed failed"
((failed == 0))
