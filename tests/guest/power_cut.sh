#!/usr/bin/env bash
# power_cut.sh [CUTS] kills the guest while it saves, boots it on the same disk, and checks the store.
set -euo pipefail
source tools/server.sh

work=$(mktemp -d)
trap 'kill_now qemu; rm -rf "$work"' EXIT
export GUEST_DISK=$work/disk GUEST_PID_FILE=$work/pid
guest=(tools/guest/run.sh env GTEST_COLOR=no)
program=bazel-bin/tests/guest/power_cut_guest
check=() only=(--gtest_filter='*Saves*')

for ((cut = 0; cut < ${1:-1}; ++cut)); do
  "${guest[@]}" "${check[@]}" "$program" "${only[@]}" >"$work/log" 2>&1 &
  await_line '^acknowledged 5$' "$work/log" $!
  sleep "0.$RANDOM"
  # shellcheck disable=SC2034 # kill_now reads it.
  qemu=$(<"$GUEST_PID_FILE")
  kill_now qemu
  wait $! || true
  if grep -aq FAILED "$work/log"; then cat "$work/log" && exit 1; fi
  check=("CKPT_TEST_ACKNOWLEDGED=$(sed -n 's/^acknowledged \([0-9]\+\)$/\1/p' "$work/log" | sort -n | tail -n 1)")
  only=()
  rm "$work/log"
done
"${guest[@]}" "${check[@]}" "$program" --gtest_filter='*Loses*'
