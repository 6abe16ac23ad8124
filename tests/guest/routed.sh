#!/usr/bin/env bash
# Runs rdma_test's Routed cases in a guest of their own, whose packets pass a router.
#
# Soft-RoCE works only in the first network namespace, so the client's devices, c1 and c2, and the
# server's, s1 and s2, are all there. Each is on a subnet of its own, with a veth to the namespace
# `router`. Rules send RoCE packets that way although their destination is local.
set -euo pipefail
source tools/setup.sh
if [[ ${1:-} != --inside ]]; then
  exec tools/guest/run.sh env GTEST_COLOR=no "$0" --inside
fi

mount -t tmpfs run /run
ip netns add router
ip netns exec router sysctl -qw net.ipv4.ip_forward=1
sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv6.conf.default.disable_ipv6=1
ip rule add priority 100 lookup local
ip rule del priority 0
subnet=0
for nic in c1 c2 s1 s2; do
  prefix=10.0.$((++subnet))
  ip link add "to_$nic" mtu 9000 type veth peer name "$nic" mtu 9000 netns router
  ip address add "$prefix.2/24" dev "to_$nic"
  ip link set "to_$nic" up
  ip -n router address add "$prefix.1/24" dev "$nic"
  ip -n router link set "$nic" up
  ip route add default via "$prefix.1" dev "to_$nic" table "$subnet"
  ip rule add priority 10 iif lo from "$prefix.2" to 10.0.0.0/16 lookup "$subnet"
  # This is for the kernel's check that a request can be answered by the way that it came.
  ip rule add priority 10 oif "to_$nic" from "$prefix.2" to 10.0.0.0/16 lookup "$subnet"
  rdma link add "$nic" type rxe netdev "to_$nic"
done
ip netns exec router nft add table ip wall
ip netns exec router nft add chain ip wall passing '{ type filter hook forward priority 0; }'

bazel-bin/tests/guest/rdma_test '--gtest_filter=Routed.*'
