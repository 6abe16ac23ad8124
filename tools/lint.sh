#!/usr/bin/env bash
# Every linter on all code. Warnings are errors. With --fix, it only reformats.
set -euo pipefail
source tools/setup.sh
install_packages clang-format-19 clang-tidy-22 libclang-rt-22-dev shellcheck
set_up_python all
if ! buildifier=$(command -v buildifier); then
  install_from_conda buildifier buildifier ||
    die "lint needs buildifier, which Debian lacks: put it, or a conda client, on PATH"
  buildifier=$CACHE/buildifier/bin/buildifier
fi

# files PATTERN... prints the project's files whose names match.
files() {
  local pattern tests=()
  for pattern in "$@"; do tests+=(-o -name "$pattern"); done
  find . \( -name .git -o -name .cache -o -name dist \) -prune -o -type f \
    \( -false "${tests[@]}" \) -printf '%P\n' | sort
}
mapfile -t cpp < <(files '*.c' '*.cc' '*.h' '*.hpp' '*.cu' '*.cuh')
mapfile -t starlark < <(files BUILD.bazel WORKSPACE '*.bzl')
mapfile -t shell < <(files '*.sh')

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

say "clang-tidy"
set_up_build
set_up_fake_driver
generated=$(mktemp -d)
trap 'rm -rf "$generated"' EXIT
protoc -Iproto "--cpp_out=$generated" proto/ckptd/*.proto
read -ra flags <<<"-I. -Iclient/include -isystem $generated $(pkg-config --cflags spdlog)"
needs_cuda='^$'
if have_cuda; then
  flags+=(-isystem "$(cuda_root)/include" -DCKPT_EXAMPLE_CUDA -DCKPT_ACCEPT_CUDA)
  [[ -z ${CKPT_CUFILE_HEADER:-} ]] || flags+=(-isystem "${CKPT_CUFILE_HEADER%/*}")
  ln -sf "$CKPT_NEWER_CUDA_HEADER" "$CACHE/newer_cuda.h"
  flags+=(-idirafter "$CACHE")
else
  needs_cuda='/cuda/|/gpu_|\.cu$'
  say "clang-tidy leaves out the files that need the CUDA Toolkit"
fi

# Most of the time goes into the headers, so many files are read as one: all of the client, all of the
# server, and elsewhere a folder's tests, or its other files. A program, and a file that is not C++,
# is read alone.
batches() {
  local file key
  local -A joined
  for file in $(files '*.c' '*.cc' '*.cu' | grep -Ev "$needs_cuda"); do
    case $file in
      *_test.cc) key=${file%/*}_test ;;
      client/* | server/*) key=${file%%/*} ;;
      *) key=${file%/*} ;;
    esac
    if [[ $file != *.cc || $file == */no_cuda.cc || $file == */fake_checkpoint.cc ]] || grep -q '^int main' "$file"; then key=$file; fi
    joined[$key]+=" $file"
  done
  printf '%s\n' "${joined[@]# }" | sort -r
}

tidy() {
  local sources language=(-std=c++20) other
  read -ra sources <<<"${*: -1}"
  [[ ${sources[0]} == *.c ]] && language=(-std=c11)
  # Clang cannot read the headers of a toolkit that is newer than itself.
  [[ ${sources[0]} == *.cu ]] &&
    language+=(--cuda-host-only -nocudainc -nocudalib -include tools/cuda_builtins.h)
  for other in "${sources[@]:1}"; do language+=(-include "$other"); done
  clang-tidy-22 --quiet "${sources[0]}" -- "${language[@]}" "${@:1:$#-1}" \
    2> >(grep -v ' generated' >&2)
}
export -f tidy
batches | xargs -d '\n' -P "$(nproc)" -n 1 bash -c 'tidy "$@"' tidy "${flags[@]}" || status=1

((status == 0)) || die "lint failed; ./dev lint --fix mends the formatting"
say "lint is clean"
