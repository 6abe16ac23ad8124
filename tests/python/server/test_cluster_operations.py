"""A cluster as its operator sees it: through ckpt, the metrics and the log."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

import ckptd
from support import CKPT, call, channel_to, ckpt, eventually, must
from watched import begin, three_nodes


@pytest.fixture
def cluster():
    with three_nodes() as (etcd, nodes):
        with ckptd.open(f"{nodes[0].url}/run") as run:
            run.save({"w": np.arange(1000, dtype=np.float32)}, 1)
        yield etcd, nodes


def test_a_node_is_drained_and_forgotten(cluster):
    _, (first, second, leaving) = cluster

    def states():
        listed = call(*CKPT, "doctor", "--only=store", first.url).stdout.splitlines()
        return "".join(line for line in listed if leaving.address in line)

    found = ckpt("doctor", first.url)["findings"]
    reached = [one["text"].split()[0] for one in found if one["check"] == "node"]
    assert sorted(reached) == sorted([second.address, leaving.address])
    assert "is up; drain it" in call(*CKPT, "forget", first.url, leaving.address).stderr
    assert ckpt("drain", first.url, leaving.address)["draining"]
    assert "add a node first" in call(*CKPT, "replicas", first.url, "3").stderr
    eventually(lambda: "up, drained" in states())
    leaving.kill()
    eventually(lambda: "down, drained" in states())
    assert (first.metric("nodes"), first.metric("nodes_down")) == (3, 0)
    assert ckpt("forget", first.url, leaving.address)["forgotten"]
    assert ckpt("replicas", second.url, "1")["replicas"] == 1
    report = ckpt("doctor", "--only=store", first.url)
    assert (len(report["nodes"]), report["replicas"], report["healthy"]) == (2, 1, True)


def test_a_name_with_several_addresses_serves_only_to_find_the_nodes(cluster):
    _, nodes = cluster
    Path("hosts").write_text("127.0.0.2 nodes\n127.0.0.1 nodes\n")
    with_hosts = ["unshare", "-rm", "sh", "-c", 'mount --bind hosts /etc/hosts && "$@"', "sh"]
    url = nodes[0].url.replace("127.0.0.1", "nodes")
    examined = must(*with_hosts, *CKPT, "doctor", url, "--transport=tcp", RESOLV_MULTI="on")
    assert re.search(r"server +ckptd \S+ at 127.0.0.1:", examined)
    assert examined.count("is reached over tcp") == 2


def test_a_checkpoint_is_copied_out_of_a_cluster_and_into_it(cluster):
    _, nodes = cluster
    state = {f"w{at}": np.random.default_rng(at).bytes(5 << 20) for at in range(3)}
    with ckptd.open("./here") as run:
        run.save(state, 3)
    ckpt("cp", "./here", f"{nodes[0].url}/copy")
    assert ckpt("cp", f"{nodes[1].url}/copy", "./back")["bytes_sent"] >= 15 << 20
    with ckptd.open("./back") as run:
        assert run.load(3) == state


def test_every_node_shows_the_whole_store_until_etcd_is_gone(cluster):
    etcd, nodes = cluster
    assert ckpt("pull", f"{nodes[1].url}/run", "out", "--dtype", "bf16")["transport"] == "shm"
    for node in nodes:
        with channel_to(node) as channel, contextlib.suppress(IndexError):
            # Only the node that is to coordinate this attempt gives a session.
            begin(channel, "run", 2, attempt=bytes(range(16)))
    for node in nodes:
        assert {save["step"] for save in ckpt("ls", f"{node.url}/run")["saves"]} == {2}
        assert node.metric("run_disk_bytes", run="run") >= 4000

    etcd.kill()
    eventually(lambda: any("scrubber will try again" in one["message"] for one in node.log()))
    rounds = node.metric("scrub_rounds_total")
    assert node.metric("catalog_up") == 0
    assert node.metric("scrub_rounds_total") == rounds
    examined = call(*CKPT, "doctor", node.url, "--timeout=4s")
    assert examined.returncode == 4
    assert re.search("ok +server.*problem +cluster.*fix: see that etcd", examined.stdout, re.S)
