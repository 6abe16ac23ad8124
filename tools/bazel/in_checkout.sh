#!/usr/bin/env bash
# Runs the command of a checkout_test among the files that it names, laid out as in the checkout.
set -euo pipefail
copy=$TEST_TMPDIR/checkout
cp -rL "$TEST_SRCDIR/checkout" "$copy"
ln -s "$TEST_SRCDIR/$TEST_WORKSPACE" "$copy/bazel-bin"
[[ -z ${CKPT_DIST:-} ]] || ln -s "$CKPT_DIST" "$copy/dist"
cd "$copy"
exec "$@"
