#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...] runs each fuzzer for that long, and keeps what it finds in the corpus.
set -euo pipefail
source tools/setup.sh

seconds=$1 targets=("${@:2}")
((${#targets[@]} > 0)) || targets=(codec control differences link manifest safetensors tokens url trees)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for target in "${targets[@]}"; do
  if [[ $target == trees ]]; then
    ./dev package
    set_up_python all
    install_wheel
    pip install -q atheris
    fuzzer=(python tests/python/fuzz_trees.py)
  else
    set_up_build
    install_packages clang-19 libclang-rt-19-dev lld-19
    run_bazel build --config=fuzz //tests/fuzz:fuzzer
    fuzzer=(env "CKPT_FUZZ_TARGET=$target" "$(realpath bazel-bin/tests/fuzz/fuzzer)")
  fi
  corpus=tests/fuzz/corpus/$target.tar.gz
  mkdir "$work/$target" "$work/$target-kept"
  tar -xzf "$corpus" -C "$work/$target"
  fuzzer+=(-max_len=2048 -timeout=10 -close_fd_mask=2 "-artifact_prefix=$CACHE/$target-")
  "${fuzzer[@]}" -max_total_time="$seconds" "$work/$target"
  if [[ $target == trees ]]; then
    mv "$work/$target"/* "$work/$target-kept" # Under Atheris, a merge keeps nothing.
  else
    "${fuzzer[@]}" -merge=1 -use_counters=0 "$work/$target-kept" "$work/$target"
  fi
  tar -czf "$corpus" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -C "$work/$target-kept" .
done
