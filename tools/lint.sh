#!/usr/bin/env bash
# Every linter on all code. Warnings are errors. With --fix, it only reformats. With --quick it leaves
# out clang-tidy, for a caller that runs //tools:tidy beside other tests.
set -euo pipefail
source tools/setup.sh
set_up_linters

# files PATTERN prints the project's files whose names match.
files() { project_files | grep -E "(^|/)($1)\$"; }
mapfile -t cpp < <(files '.*\.(c|cc|h|hpp|cu|cuh)')
mapfile -t starlark < <(files 'BUILD\.bazel|WORKSPACE|.*\.bzl')
mapfile -t shell < <(files '.*\.sh')

if [[ ${1:-} == --fix ]]; then
  clang-format-19 -i "${cpp[@]}"
  "$buildifier" -lint=fix "${starlark[@]}"
  ruff check -q --no-cache --fix-only .
  ruff format -q --no-cache .
  exit
fi

status=0
say "clang-format, buildifier and shellcheck"
clang-format-19 --dry-run -Werror "${cpp[@]}" || status=1
"$buildifier" -mode=check -lint=warn "${starlark[@]}" || status=1
shellcheck -x dev .ci/run tools/guest/init deploy/debian/ckptd/{postinst,prerm} deploy/slurm/train.sbatch "${shell[@]}" || status=1

say "ruff and mypy"
ruff format -q --no-cache --check . || status=1
ruff check -q --no-cache . || status=1
mypy --cache-dir "$CACHE/mypy" || status=1
mypy --cache-dir "$CACHE/mypy" examples || status=1 # Apart, since deploy/ has a train.py too.

if [[ ${1:-} != --quick ]]; then
  say "clang-tidy"
  set_up_build
  set_up_fake_driver
  run_checkout_tests //tools:tidy || status=1
fi

((status == 0)) || die "lint failed; ./dev lint --fix mends the formatting"
say "lint is clean"
