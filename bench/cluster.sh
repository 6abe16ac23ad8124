#!/usr/bin/env bash
# cluster.sh BIN BENCHES DIR [MB_PER_S]: how saves and restores grow with the nodes, and what
# coordination costs. The kernel caps each node's rate on DIR's disk, so that the host is not the
# limit. That takes root.
set -euo pipefail
source bench/figures.sh
bin=$1 benches=$2 cap=$((${4:-40} * 1000000)) mib=512

work=$(mktemp -d -p "$3")
groups=()
trap 'kill_now node_{1..4} etcd_pid; rmdir "${groups[@]}" 2>/dev/null; rm -rf "$work"' EXIT

source_device=$(findmnt -no SOURCE -T "$work")
disk=$(lsblk -nspo MAJ:MIN,TYPE "$source_device" | awk '$2 != "part" { print $1; exit }')

# throttle PID puts the process into a control group of its own.
throttle() {
  local group=/sys/fs/cgroup/ckptd-bench-$1
  [[ ! -d /sys/fs/cgroup/blkio ]] || group=/sys/fs/cgroup/blkio/ckptd-bench-$1
  mkdir "$group"
  groups+=("$group")
  if [[ -e $group/io.max ]]; then
    echo "$disk rbps=$cap wbps=$cap" >"$group/io.max"
  else
    echo "$disk $cap" | tee "$group"/blkio.throttle.{read,write}_bps_device >/dev/null
  fi
  echo "$1" >"$group/cgroup.procs"
}

# add_node NUMBER COPIES
add_node() {
  start_server "$bin/ckptd" "$nodes/$1" 127.0.0.1 --etcd "$etcd_address" --etcd-prefix "$nodes" --replicas "$2"
  printf -v "node_$1" %s "$server_pid"
}

# start_cluster NODES COPIES [capped] replaces the cluster, and sets `server_url`.
start_cluster() {
  local node
  kill_now node_{1..4}
  rm -rf "$work"/nodes.*
  nodes=$(mktemp -d -p "$work" nodes.XXXXXX)
  for ((node = 1; node <= $1; ++node)); do
    add_node "$node" "$2"
    [[ -z ${3:-} ]] || throttle "$server_pid"
  done
}

# measure NAME SIZE
measure() {
  local result way
  result=$("$bin/ckpt" bench "$server_url" --transport tcp --only store --memory host --size "$2" \
    --repeat 1 --json)
  for way in save restore; do record "$1, $way" "$(jq ".${way}_gb_per_s.median" <<<"$result")"; done
}

start_etcd "$work"
for ((round = 0; round < ROUNDS; ++round)); do
  for shape in "1 1" "4 1" "4 2"; do
    # shellcheck disable=SC2086 # It is two numbers.
    start_cluster $shape capped
    measure "nodes=${shape/ / N=}" "${mib}MiB"
  done
done
echo
echo "$mib MiB over tcp, with each node's disk capped at $((cap / 1000000)) MB/s, medians of $ROUNDS:"
show nodes={"1 N=1","4 N=1","4 N=2"}", "{save,restore}
for way in save restore; do compare "nodes=4 N=1, $way" "nodes=1 N=1, $way" 3.5; done

start_cluster 4 2
for ((round = 0; round < 4 * ROUNDS; ++round)); do measure small 1KB; done
echo
echo "Four nodes and two copies, not capped:"
for way in save restore; do
  printf '  %s of 1 KB: %.3g ms\n' "$way" "$(jq -n "1e-3 / $(median "small, $way")")"
done
for shape in "1 250000" "256 256"; do
  for ((round = 0; round < ROUNDS; ++round)); do
    # shellcheck disable=SC2086 # It is two numbers.
    record "$shape" "$("$benches/ranks_bench" "$server_url/${shape% *}-$round" $shape)"
  done
  printf '  save of %s tensors of 1 KiB with world_size %s: %.3g s\n' "${shape#* }" "${shape% *}" "$(median "$shape")"
done
for ((round = 0; round < ROUNDS; ++round)); do
  record digests "$("$benches/commit_bench" "$server_url/digests-$round" 128)"
done
echo "The commit of 128 GiB gathers its digests, and stores them in two copies of its manifest:"
show digests

is_whole() { "$bin/ckpt" doctor --only store "$server_url" >/dev/null; }
await_copies() { until is_whole; do ((SECONDS < deadline)) && sleep 0.1 || return; done; }
# What the disk can do with a repair's load: it reads each byte at one node, and writes it at another.
copy_directly() {
  find "$work"/nodes.*/1 -name '*.pack' -print0 |
    xargs -0 -P 4 -I {} dd if={} of={}.copy bs=4M iflag=direct oflag=direct conv=fsync status=none
}
record_link() {
  local port
  port=$(free_port)
  iperf3 --server --bind 127.0.0.1 --port "$port" --one-off --forceflush >"$work/iperf.log" &
  await_line listening "$work/iperf.log" $!
  record link "$(iperf3 --client 127.0.0.1 --port "$port" --time 2 --json | jq '.end.sum_received.bits_per_second / 8e9')"
}
make_model "$work/model.safetensors" 4096
for ((round = 0; round < ROUNDS; ++round)); do
  start_cluster 1 1
  "$bin/ckpt" push "$work/model.safetensors" "$server_url/model" >/dev/null
  record disk "$(jq -n "4.295 / $(seconds copy_directly)")"
  rm "$work"/nodes.*/1/store/packs/*.copy
  record_link
  add_node 2 1
  "$bin/ckpt" replicas "$server_url" 2 >/dev/null
  deadline=$((SECONDS + 300))
  record repair "$(jq -n "4.295 / $(seconds await_copies)")"
done
echo "An empty node copies 4 GiB from another:"
show repair disk link
compare repair "$(jq -rn "if $(median disk) < $(median link) then \"disk\" else \"link\" end")" 0.7
$all_met
