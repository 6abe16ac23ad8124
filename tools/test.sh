#!/usr/bin/env bash
# Lints, runs the C++ and Python tests here and others in the Soft-RoCE guest, and ends with the time
# of each stage and the count. Bazel runs again only what a change can affect.
# --full adds the slow tests and the sanitizers. With --tsan only the C++ tests run, under ThreadSanitizer.
# shellcheck disable=SC2317 # `stage` calls the functions.
set -euo pipefail
source tools/setup.sh
mode=${1:-}

passed_case='^(\[       OK \]|PASSED )'
passed=0 failed=0 times=()
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# stage NAME COMMAND...
stage() {
  local start=$SECONDS
  say "$1"
  "${@:2}"
  times+=("$(printf '%5d s  %s' $((SECONDS - start)) "$1")")
}

# count STATUS LOG... counts the cases in logs of GoogleTest or pytest. A failure that no case owns up
# to, such as a crash or a linter's, counts as one.
count() {
  local status=$1 good bad
  cat "${@:2}" >"$work/logs" || status=1
  good=$(grep -acE "$passed_case" "$work/logs" || true)
  bad=$(grep -acE '^(\[  FAILED  \].* ms\)$|FAILED |ERROR )' "$work/logs" || true)
  ((bad > 0 || (status == 0 && good > 0))) || bad=1
  passed=$((passed + good)) failed=$((failed + bad))
  grep -aE '^(skipped: |SKIPPED )' "$work/logs" | sort | uniq -c || true
}

# log_of TARGET...
log_of() {
  local target
  for target in "$@"; do
    target=bazel-testlogs/${target#//}
    compgen -G "${target/://}/shard_*/test.log" || echo "${target/://}/test.log"
  done
}

install_tools() {
  set_up_build
  set_up_fake_driver
  install_packages cmake etcd-server git make openssl rclone
  [[ $mode != --full ]] || install_packages clang-19 libclang-rt-19-dev lld-19
}

other_tools() { set_up_promtool && set_up_guest && set_up_linters; }

# cpp_tests [BAZEL_FLAG...]
cpp_tests() {
  local status=0 jobs=$(($(nproc) + 1)) targets logs
  run_bazel test "$@" //... --build_tests_only --keep_going "--jobs=$jobs" \
    "--local_cpu_resources=$jobs" "--local_test_jobs=$jobs" || status=$?
  mapfile -t targets < <("${bazel[@]}" query "${bazel_flags[@]}" 'kind(cc_test, //...)' 2>/dev/null)
  mapfile -t logs < <(log_of "${targets[@]}")
  count "$status" "${logs[@]}"
}

long_faults() {
  local status=0 targets=(//tests:{archive,crash,disks,simulation}_test) logs
  run_bazel test --config=asan "${targets[@]}" '--test_arg=--gtest_filter=Long*:Simulation.*' \
    --test_env=CKPT_SIMULATION_SEEDS=16 --test_timeout=900 || status=$?
  mapfile -t logs < <(log_of "${targets[@]}")
  count "$status" "${logs[@]}"
}

# one_check COMMAND...
one_check() { if "$@"; then passed=$((passed + 1)); else failed=$((failed + 1)); fi; }

# checkout_tests TARGET...
checkout_tests() {
  local status=0 logs log
  run_checkout_tests "$@" || status=$?
  mapfile -t logs < <(log_of "$@" | grep '^bazel-testlogs/tests/')
  for log in "${logs[@]}"; do # A filter that matches no test must not pass.
    grep -aqE "$passed_case" "$log" || { say "nothing passed in $log" && status=1; }
  done
  count "$status" "${logs[@]}"
}

python_tests() {
  install_wheel
  checkout_tests "--test_env=CKPT_DIST=$PWD/dist" "--test_env=CKPT_WHEEL=$(<"$CACHE/venv/wheel")" \
    //tests:{python,docs}
}

# pytest_outside_bazel ARGUMENT...
pytest_outside_bazel() {
  local status=0
  tests/python/run.sh "$@" >"$work/python" 2>&1 || status=$?
  grep -av '^PASSED ' "$work/python" || true
  count "$status" "$work/python"
}

# They build packages and read the whole checkout.
slow_python_tests() {
  set_up_minio
  ./dev package
  run_bazel build //bench:all //tests/hardware:accept
  pytest_outside_bazel -m full
}

torchtitan_tests() {
  set_up_torchtitan
  PATH=$CACHE/torchtitan/bin:$PATH pytest_outside_bazel tests/python/trainers/check_torchtitan.py
}

stage "installing the compilers and libraries" install_tools
if [[ $mode != --tsan ]]; then
  other_tools & # The downloads would leave the cores idle.
  downloads=$!
  stage "the optimized build" ./dev build
  wait "$downloads"
  other_tools
  stage "the wheel" build_wheel
  stage "the C++ tests" cpp_tests
  stage "formatters, shellcheck, ruff and mypy" one_check tools/lint.sh --quick
  stage "clang-tidy, and verbs in the guest" checkout_tests //tools:tidy //tests/guest:{verbs,link_goes_down}
  stage "the Python tests and the docs' examples" python_tests
fi
if [[ $mode == --full ]]; then
  stage "the C++ tests, under ASan and UBSan" cpp_tests --config=asan
  stage "each file compiled alone" one_check run_bazel build --config=unjoined --keep_going //:dist
  stage "every kind of disk fault, and a longer simulation" long_faults
  guests=(//tests/guest:{more_verbs,nic_fails,power_cut,routed})
  ! have_cuda || { install_packages criu && guests+=(//tests/guest:{arena,criu}); }
  stage "clang-analyzer, and more faults in the guest" checkout_tests //tools:analyzer "${guests[@]}"
  stage "packages, and all of a cluster's faults" slow_python_tests
  stage "TorchTitan" torchtitan_tests
fi
[[ -z $mode ]] || stage "the C++ tests, under ThreadSanitizer" cpp_tests --config=tsan

printf '%s\n' "${times[@]}" "$(printf '%5d s  in all' $SECONDS)"
echo "$passed passed, $failed failed"
exit $((failed > 0))
