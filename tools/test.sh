#!/usr/bin/env bash
# Runs the C++ and Python tests here, and those in the Soft-RoCE guest, and ends with their count.
# The C++ tests here run under ASan and UBSan. With --tsan only they run, under ThreadSanitizer.
set -euo pipefail
source tools/setup.sh
set_up_build
set_up_fake_driver
install_packages clang-19 libclang-rt-19-dev cmake etcd-server git make openssl
sanitizer=asan
[[ ${1:-} != --tsan ]] || sanitizer=tsan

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

finish() {
  echo "$passed passed, $failed failed"
  exit $((failed > 0))
}

in_guest() {
  status=0
  "$@" >"$log" 2>&1 || status=$?
  if ((status == 0)); then grep -a PASSED "$log"; else cat "$log"; fi
  count "$status"
}

# Downloads, and tests that wait, would leave a core idle.
[[ $sanitizer != asan ]] || (set_up_promtool && set_up_guest && set_up_python all) &
jobs=$(($(nproc) + 1))
status=0
run_bazel test "--config=$sanitizer" //... --build_tests_only --keep_going "--jobs=$jobs" \
  "--local_cpu_resources=$jobs" "--local_test_jobs=$jobs" || status=$?
wait $!
for target in $("${bazel[@]}" query "${bazel_flags[@]}" 'tests(//...)' 2>/dev/null); do
  target=${target#//}
  cat "bazel-testlogs/${target/://}/test.log" >>"$log" || status=1
done
count "$status"
grep -a '^skipped: ' "$log" | sort | uniq -c || true

[[ $sanitizer == asan ]] || finish

./dev package
set_up_python all
install_wheel
set_up_promtool
targets=(//bench:all //tests:{rdma_test,power_cut_guest} //tests/hardware:accept)
device_faults=(TwoNics.OneCarriesOnWhenTheOtherFails LinkDown.ASaveThatWasUnderWayEndsOverTcp)
verbs_tests="bazel-bin/tests/rdma_test --gtest_filter=-${device_faults[0]}:${device_faults[1]}"
verbs_tests="tests/doctor_guest.sh && $verbs_tests"
if have_cuda; then
  targets+=(//tests:arena_test)
  verbs_tests="bazel-bin/tests/arena_test --gtest_filter='*AnyTransport' && $verbs_tests"
fi
run_bazel build "${targets[@]}"

say "running the Python tests, against the installed wheel"
status=0
pytest -q -rpfEs --color=no >"$log" 2>&1 || status=$?
grep -av '^PASSED ' "$log" || true
count "$status"

say "running the tests that need verbs, and a power cut, in the Soft-RoCE guest"
in_guest tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no sh -c "$verbs_tests"
for name in "${device_faults[@]}"; do in_guest tests/device_fault.sh "$name"; done
in_guest tests/power_cut.sh
finish
