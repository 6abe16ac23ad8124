"""etcd and three nodes, each in a network namespace of its own, around a bridge in this one.

It must run where it may change the network, as under `unshare --map-root-user --net`.
"""

import json
import shutil
import subprocess
import time
from pathlib import Path

import _ckptd_native

PROGRAMS = Path(_ckptd_native.__file__).parent / "bin"
ETCD = "192.0.2.10"


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


def wait_for(what, condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)


class Machine:
    def __init__(self, folder, address, command, ready):
        self.folder, self.address, self._command, self._ready = folder, address, command, ready
        self.data = folder / "data"
        self.data.mkdir(parents=True, mode=0o700)
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.inside = ["nsenter", "--net", "--target", str(self._holder.pid)]
        ip(f"link add {folder.name} type veth peer name eth0 netns {self._holder.pid}")
        ip(f"link set {folder.name} master bridge0 up")
        for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(words, self.inside)
        self.start()

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            start = output.tell()
            command = [*self.inside, *self._command, "--data-dir", self.data]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        wait_for(f"{self.folder.name} to start", lambda: self._ready in log.read_bytes()[start:])

    def kill(self):
        self._process.kill()
        self._process.wait()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.data)
        self.data.mkdir()
        self.start()

    def cut(self):
        """Its packets vanish, and it is not told."""
        ip(f"link set {self.folder.name} nomaster")

    def reconnect(self):
        ip(f"link set {self.folder.name} master bridge0")

    def cut_from_etcd(self):
        ip(f"route add blackhole {ETCD}", self.inside)

    def reconnect_to_etcd(self):
        ip(f"route del blackhole {ETCD}", self.inside)

    def files(self, pattern):
        return sorted(path.name for path in self.data.glob(pattern))


class Cluster:
    def __init__(self, folder, *flags):
        ip("link add bridge0 type bridge")
        ip("address add 192.0.2.1/24 dev bridge0")
        ip("link set bridge0 up")
        url = f"http://{ETCD}:2379"
        etcd = ["etcd", "--listen-client-urls", url, "--advertise-client-urls", url]
        etcd += ["--heartbeat-interval=20", "--election-timeout=100"]
        self.etcd = Machine(folder / "etcd", ETCD, etcd, b"serving insecure client")
        self.nodes = []
        for index in range(3):
            address = f"192.0.2.{11 + index}"
            command = [PROGRAMS / "ckptd", "--listen", address, "--insecure", "--etcd", ETCD]
            command += ["--replicas", "2", "--lanes", "4", *flags]
            self.nodes.append(Machine(folder / f"node{index}", address, command, b"listening on"))
        self.url = "ckpt://" + ",".join(node.address for node in self.nodes)


def ckpt(*arguments, inside=()):
    """What it prints, which for a failure has "error"."""
    command = [*inside, PROGRAMS / "ckpt", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)
