#!/usr/bin/env bash
# Runs clang-tidy on the C, C++ and CUDA files under the working directory. //tools:tidy calls it.
# With --analyzer it runs clang-analyzer's checks in place of the usual ones, for //tools:analyzer.
set -euo pipefail
source tools/setup.sh
! have_cuda || find_cufile
set_up_fake_driver
generated=$(mktemp -d)
trap 'rm -rf "$generated"' EXIT
protoc -Iproto "--cpp_out=$generated" proto/ckptd/*.proto
protoc -Iproto "--plugin=protoc-gen-grpc=$(command -v grpc_cpp_plugin)" "--grpc_out=$generated" proto/ckptd/control.proto
read -ra flags <<<"-Wthread-safety -I. -Iclient/include -isystem $generated $(pkg-config --cflags spdlog)"
export CHECKS=
left_out='^$'
if [[ ${1:-} == --analyzer ]]; then
  CHECKS='-*,clang-analyzer-core.*,clang-analyzer-cplusplus.*,clang-analyzer-deadcode.*,clang-analyzer-unix.*'
  # It loses track of std::function and of gRPC's owners, and LeakSanitizer finds real leaks.
  CHECKS+=,-clang-analyzer-cplusplus.NewDeleteLeaks
  left_out='_test\.cc$'
  # It would take the joined files for headers, and pass over them. Its shallow mode is much faster.
  flags+=(-Xclang -analyzer-opt-analyze-headers -Xclang -analyzer-config -Xclang mode=shallow)
fi
needs_cuda='^$'
if have_cuda; then
  flags+=(-isystem "$(cuda_root)/include" -DCKPT_EXAMPLE_CUDA -DCKPT_ACCEPT_CUDA)
  [[ -z ${CKPT_CUFILE_HEADER:-} ]] || flags+=(-isystem "${CKPT_CUFILE_HEADER%/*}")
  ln -s "$CKPT_NEWER_CUDA_HEADER" "$generated/newer_cuda.h"
else
  needs_cuda='/cuda/|/preload/|/gpu_|\.cu$'
  say "clang-tidy leaves out the files that need the CUDA Toolkit"
fi

# Most of the time goes into the headers, so many files are read as one: all of the client, all of the
# server, and elsewhere a folder's tests, or its other files. A program, and a file that is not C++,
# is read alone.
batches() {
  local file key
  local -A joined
  for file in $(project_files | grep -E '\.(c|cc|cu)$' | grep -Ev "$needs_cuda|$left_out"); do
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
  clang-tidy-22 --quiet "--checks=$CHECKS" "${sources[0]}" -- "${language[@]}" "${@:1:$#-1}" \
    2> >(grep -v ' generated' >&2)
}
export -f tidy
batches | xargs -d '\n' -n 1 bash -c 'tidy "$@"' tidy "${flags[@]}"
