#!/usr/bin/env bash
# run.sh DIR: every benchmark that this machine can run, with scratch files under DIR.
set -euo pipefail
source tools/setup.sh

status=0
bench/tcp.sh dist/bin "$1" || status=1
bench/files.sh dist/bin "$1" || status=1
bench/copy.sh dist/bin "$1" || status=1
bench/scale.sh dist/bin "$1" || status=1
bench/ranks.sh dist/bin bazel-bin/bench/ranks_bench "$1" || status=1
bench/load.sh dist/bin bazel-bin/bench/ranks_bench "$1" || status=1
bench/archive.sh dist/bin "$1" || status=1
bench/cluster.sh dist/bin bazel-bin/bench "$1" || status=1
echo
bazel-bin/bench/fabric_simulation || status=1
bazel-bin/bench/codec_bench || status=1
set_up_python all
install_wheel
python bench/sizes.py "$1" || status=1
if address=$(rdma_address); then
  bench/rdma.sh dist/bin "$1" "$address" 4096 || status=1
else
  echo
  echo "In the emulated Soft-RoCE guest:"
  tools/guest/run.sh bench/rdma.sh dist/bin /dev/scratch "$GUEST_ADDRESS" 128 || status=1
fi
if have_cuda && nvidia-smi -L >/dev/null 2>&1; then
  bench/gpu.sh dist/bin bazel-bin/bench/gpu_bench "$1" || status=1
  bazel-bin/bench/export_bench || status=1
  pip install -q -r bench/requirements.txt || say "some peers could not be installed"
  python bench/speed.py "$1" --json dist/speed.json || status=1
  python bench/chart.py dist/speed.json dist/speed.svg || status=1
  python bench/small.py || status=1
  python bench/unchanged.py || status=1
  for benchmark in slices training trainers folder suspend first_token deltas; do
    python "bench/$benchmark.py" "$1" || status=1
  done
else
  echo
  echo "The GPU benchmarks were not run: they need a GPU, and a build with nvcc."
fi
exit $status
