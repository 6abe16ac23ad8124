"""A ckptd with metrics and a JSON log, and a save that stays in flight."""

import contextlib
import json
import os
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

from support import Server, eventually
from wire import Message, encode


class Watched(Server):
    def __init__(self, *flags, name="store"):
        self._path = Path(f"{name}.log")
        with self._path.open("w") as log:
            flags = ("--metrics-listen", "127.0.0.1:0", "--log-format", "json", *flags)
            super().__init__(Path(name), *flags, log=log)

    def log(self):
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def page(self):
        (url,) = re.findall(r"http://\S+/metrics", self._path.read_text())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(url, timeout=60).read().decode()

    def metric(self, name, **labels):
        """The sum of the series that have those labels."""
        series = re.findall(rf"^ckptd_{name}(\{{.*\}})? (\S+)$", self.page(), re.MULTILINE)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        values = [float(value) for has, value in series if all(one in has for one in wanted)]
        assert values, f"there is no {name} with {labels}"
        return sum(values)


def begin(channel, run, step, attempt=None):
    """Returns the session of a save that waits for its second rank."""
    attempt = attempt or os.urandom(16)
    request = encode((1, run), (2, step), (3, attempt), (6, 2), (9, 60_000))
    reply = Message(channel.unary_unary("/ckptd.v1.Control/BeginSave")(request, timeout=60))
    return reply.messages(1)[0].get(1)


@contextlib.contextmanager
def three_nodes(*flags):
    """Gives etcd's process and the nodes of a cluster, in the current folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    command = ["etcd", "--listen-peer-urls=http://127.0.0.1:0"]
    command += [f"--{verb}-client-urls={url}" for verb in ("listen", "advertise")]
    with open("etcd.log", "w") as log, contextlib.ExitStack() as stack:
        etcd = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(etcd.kill)
        eventually(lambda: "serving insecure client" in Path("etcd.log").read_text())
        flags = ["--etcd", url, "--node-timeout=2s", "--scrub-interval=200ms", *flags]
        yield etcd, [stack.enter_context(Watched(*flags, name=name)) for name in "abc"]
