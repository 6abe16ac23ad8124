#!/usr/bin/env bash
# cluster_demo.sh CKPTD CKPT TRAIN [MIB]: trains against three nodes, kills one with SIGKILL, then
# the job, and has a fresh process restore and check the latest checkpoint from the other two.
set -euo pipefail
source tools/server.sh
ckptd=$1 ckpt=$2 train=$3 mib=${4:-128}

work=$(mktemp -d)
trap 'kill_now train_pid node_{1,2,3} etcd_pid; rm -rf "$work"' EXIT

echo "== starting etcd, three nodes that keep two copies, and a loop that checkpoints $mib MiB"
start_etcd "$work"
hosts=
for node in 1 2 3; do
  start_server "$ckptd" "$work/$node" 127.0.0.1 --etcd "$etcd_address" --replicas 2 --node-timeout 2s
  printf -v "node_$node" %s "$server_pid"
  hosts+=,${server_url#ckpt://}
done
url=ckpt://${hosts#,}
: >"$work/train.log"
"$train" run "$url/demo" "$mib" auto >>"$work/train.log" 2>&1 &
train_pid=$!
await_line '^step 15 is durable' "$work/train.log" "$train_pid"
kill_now train_pid node_1
cat "$work/train.log"
echo "== killed the job and the first node with SIGKILL"

echo "== restoring in a fresh process, from the two that are left"
"$train" check "$url/demo" "$mib" auto | tee "$work/check.log"
check_nothing_lost "$work/train.log" "$work/check.log"

echo "== ckpt doctor, once the node's lease has lapsed"
sleep 3
"$ckpt" doctor --only store "$url" || (($? == 1))
