#!/usr/bin/env bash
# Runs the C++ and Python tests here, and those in the Soft-RoCE guest, and ends with their count.
# The C++ tests here run under ASan and UBSan. With --tsan only they run, under ThreadSanitizer.
set -euo pipefail
source tools/setup.sh
set_up_build
set_up_fake_driver
install_packages clang-19 libclang-rt-19-dev lld-19 cmake etcd-server git make openssl
sanitizer=asan
[[ ${1:-} != --tsan ]] || sanitizer=tsan

passed=0 failed=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# count STATUS LOG counts the cases in a log of GoogleTest or pytest. A failure that no case owns up
# to, such as a crash, counts as one.
count() {
  local status=$1 log=$2 good bad
  good=$(grep -acE '^(\[       OK \]|PASSED )' "$log" || true)
  bad=$(grep -acE '^(\[  FAILED  \].* ms\)$|FAILED |ERROR )' "$log" || true)
  ((bad > 0 || (status == 0 && good > 0))) || bad=1
  passed=$((passed + good)) failed=$((failed + bad))
}

finish() {
  echo "$passed passed, $failed failed"
  exit $((failed > 0))
}

# in_guest NAME COMMAND... leaves the command's log and status, to be counted later.
in_guest() {
  local status=0
  "${@:2}" >"$work/$1.guest" 2>&1 || status=$?
  echo "$status" >"$work/$1.status"
}

# Downloads, and tests that wait, would leave a core idle.
[[ $sanitizer != asan ]] ||
  (set_up_promtool && set_up_guest && set_up_python all && say "the tests' tools are installed") &
jobs=$(($(nproc) + 1))
status=0
run_bazel test "--config=$sanitizer" //... --build_tests_only --keep_going "--jobs=$jobs" \
  "--local_cpu_resources=$jobs" "--local_test_jobs=$jobs" || status=$?
wait $!
for target in $("${bazel[@]}" query "${bazel_flags[@]}" 'tests(//...)' 2>/dev/null); do
  target=${target#//}
  cat "bazel-testlogs/${target/://}/test.log" >>"$work/cpp" || status=1
done
count "$status" "$work/cpp"
grep -a '^skipped: ' "$work/cpp" | sort | uniq -c || true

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

say "running the tests that need verbs, and a power cut, in the Soft-RoCE guest"
{
  in_guest verbs tools/guest/run.sh env "CKPT_TEST_RDMA_ADDRESS=$GUEST_ADDRESS" GTEST_COLOR=no sh -c "$verbs_tests"
  for name in "${device_faults[@]}"; do in_guest "$name" tests/device_fault.sh "$name"; done
  in_guest power_cut tests/power_cut.sh
} &
guests=$!

say "running the Python tests, against the installed wheel"
status=0
# Without stored bytecode, each new process would compile PyTorch again.
PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$CACHE/bytecode \
  pytest -q -rpfEs --color=no >"$work/python" 2>&1 || status=$?
grep -av '^PASSED ' "$work/python" || true
count "$status" "$work/python"

wait "$guests"
for log in "$work"/*.guest; do
  status=$(<"${log%.guest}.status")
  if ((status == 0)); then grep -a PASSED "$log"; else cat "$log"; fi
  count "$status" "$log"
done
finish
