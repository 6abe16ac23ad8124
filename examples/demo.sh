#!/usr/bin/env bash
# demo.sh CKPTD TRAIN [TRANSPORT [HOST [MIB]]]: trains, kills the job and the server with SIGKILL,
# and has a fresh process restore and check the latest checkpoint.
set -euo pipefail
source tools/server.sh
ckptd=$1 train=$2 transport=${3:-auto} host=${4:-127.0.0.1} mib=${5:-256}

work=$(mktemp -d)
trap 'kill_now train_pid server_pid; rm -rf "$work"' EXIT

echo "== starting ckptd, and a training loop that checkpoints $mib MiB"
start_server "$ckptd" "$work" "$host"
: >"$work/train.log"
"$train" run "$server_url/demo" "$mib" "$transport" >>"$work/train.log" 2>&1 &
train_pid=$!
await_line '^step 15 is durable' "$work/train.log" "$train_pid"
kill_now train_pid server_pid
cat "$work/train.log"
echo "== killed both with SIGKILL"

echo "== restarting ckptd, and restoring in a fresh process"
start_server "$ckptd" "$work" "$host"
"$train" check "$server_url/demo" "$mib" "$transport" | tee "$work/check.log"
check_nothing_lost "$work/train.log" "$work/check.log"
