#!/usr/bin/env bash
# run.sh ARGUMENT... runs pytest against the installed wheel, a file at a time in several processes.
set -euo pipefail
source tools/setup.sh
# Without stored bytecode, each new process would compile PyTorch again.
PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$CACHE/bytecode \
  pytest -q -rpfEs --color=no --durations=25 --dist=loadfile --no-loadscope-reorder "$@"
# Checkouts share the venv, and Bazel would remember this result as that of the other wheel.
[[ -z ${CKPT_WHEEL:-} || $CKPT_WHEEL == "$(<"$CACHE/venv/wheel")" ]] ||
  die "another wheel was installed while the tests ran"
