"""The order of the source folders. A folder may use only those that are listed before it.

The client and the server both come after `common`, and never use each other.
"""

_COMMON = [
    "common",
    "common/codec",
    "common/layout",
    "common/net",
    "common/rdma",
]

_CLIENT = [
    "client/memory",
    "client/plan",
    "client/rdma",
    "client/control",
    "client/transport",
    "client/transfer",
    "client/run",
    "client/preload",
    "client/process",
    "client",
    "client/formats",
    "client/doctor",
    "client/cli",
]

_SERVER = [
    "server/store/disk",
    "server/store/volumes",
    "server/store/packs",
    "server/store/storage",
    "server/catalog",
    "server/archive/remote",
    "server/archive",
    "server/catalog/local",
    "server/metrics",
    "server/rpc",
    "server/data",
    "server/control",
    "server/cluster/metadata",
    "server/cluster/node",
    "server/cluster/save",
    "server/cluster/repair",
    "server/cluster",
    "server",
]

def later_layers():
    """Who may use this folder's library.

    Returns:
      A visibility: the folders after this one, the tests and the benchmarks.
    """
    folder = native.package_name()
    orders = [order for order in [_COMMON + _CLIENT, _COMMON + _SERVER] if folder in order]
    if not orders:
        fail("give %s its place in tools/bazel/layers.bzl" % folder)
    later = {one: None for order in orders for one in order[order.index(folder) + 1:]}
    return ["//%s:__pkg__" % one for one in later] + ["//bench:__pkg__", "//tests:__subpackages__"]
