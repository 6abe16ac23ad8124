"""What lies past a limit is refused, by processes with little memory and little time."""

import json
import os
import re
import resource
import socket
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import ckptd
import fuzz_trees
from support import CKPT, CKPTD, Server, assert_same, channel_to, ckpt, eventually, full
from wire import Message, encode

# Threads' stacks count as data.
CAPPED = ["prlimit", f"--data={768 << 20}", f"--stack={1 << 20}", "--cpu=20"]


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    flags = ["--lanes", "2", "--metadata-memory", "32MiB"]
    with Server(tmp_path_factory.mktemp("store"), *flags, command=[*CAPPED, *CKPTD]) as server:
        yield server
        with ckptd.open(f"{server.url}/afterwards") as run:
            run.save({"w": np.arange(9)}, 1)


@pytest.fixture
def call(capped):
    sessions = []
    with channel_to(capped) as channel:

        def call(method, *fields, **options):
            send = channel.unary_unary(f"/ckptd.v1.Control/{method}")
            reply = Message(send(encode(*fields), timeout=20, **options))
            if method in ("BeginSave", "BeginProbe"):
                reply = reply.messages(1)[0] if method == "BeginSave" else reply
                sessions.append(reply.get(1))
            return reply

        yield call
        for session in sessions:
            call("End", (1, session))


def begin(call, *fields):
    return call("BeginSave", (1, "run"), (2, 1), (3, os.urandom(16)), (6, 1), (9, 60_000), *fields)


def shard(name, *shape):
    box = [(field, 0 if field == 6 else size) for field in (5, 6, 7) for size in shape]
    return 2, encode((1, name), (4, "F32"), *box, (8, bytes(16)))


def refused(why):
    return pytest.raises(grpc.RpcError, check=lambda error: why in error.details())


@pytest.mark.parametrize(
    ("field", "why"),
    [
        ((1, "r" * 513), "512"),
        ((6, 2**20 + 1), "out of range"),
        ((2, -1), "out of range"),
        ((11, 2**64 - 1), "no space left"),
    ],
)
def test_a_save_past_a_limit(call, field, why):
    with refused(why):
        begin(call, field)


@pytest.mark.parametrize(
    ("declared", "why"),
    [
        (shard("n" * 16385, 1), "16"),
        (shard("w", *[1] * 65), "64"),
        (shard("w", 2**62, 2**62), "large"),
        (shard("w", 2**32, 2**32), "large"),
        (shard("w", -1), "negative"),
        (shard("w", 2**47), "--metadata-memory"),
        (shard("w" * (2 << 20), 1), "larger than max"),
    ],
    ids=["name", "dimensions", "overflow", "wrap", "negative", "digests", "message"],
)
def test_a_tensor_past_a_limit(call, declared, why):
    session = begin(call).get(1)
    with refused(why):
        call("Declare", (1, session), declared)


@pytest.mark.parametrize("mib", [64, full(900)])  # The second is more than the server may have.
def test_a_small_message_does_not_unpack_into_a_large_one(capped, call, mib):
    process = Path(f"/proc/{capped.process.pid}")

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) >> 10

    (process / "clear_refs").write_text("5")  # Resets the peak.
    before = peak_mib()
    with pytest.raises(grpc.RpcError):
        call("Ping", (1, 1), (9, bytes(mib << 20)), compression=grpc.Compression.Gzip)
    assert peak_mib() - before < 32


@pytest.mark.parametrize(
    "fields",
    [b"\x12\0" * 1_000_000, encode((2, b"\x4a\0" * 1_000_000)), encode((3, bytes(2_000_000)))],
    ids=["shards", "extents", "numbers"],
)
def test_small_requests_do_not_parse_into_large_ones(capped, fields):
    with channel_to(capped) as channel:
        declare = channel.unary_unary("/ckptd.v1.Control/Declare")
        for answer in [declare.future(fields, timeout=20) for _ in range(16)]:
            assert "--metadata-memory" in answer.details()


def test_running_out_of_descriptors_passes(tmp_path):
    def make_token(name):
        command = [*CKPTD, "token", name, "--tokens", "tokens", "--write", "/"]
        Path(name).write_bytes(subprocess.check_output(command, timeout=20))
        return {"token_file": name, "timeout": 5}

    kept, lines = make_token("kept"), Path("tokens").read_text()
    revoked = make_token("revoked")
    with (
        open("log", "w") as log,
        Server(tmp_path / "store", "--tokens", "tokens", log=log) as server,
        ckptd.open(f"{server.url}/run", **kept) as run,
        ckptd.open(f"{server.url}/run", **revoked) as other,
        channel_to(server) as channel,
    ):
        run.save({"w": np.ones(1)}, 1)
        token = [("authorization", "Bearer " + Path("kept").read_text().strip())]

        def call(method, *fields):
            channel.unary_unary(f"/ckptd.v1.Control/{method}")(encode(*fields), 20, token)

        call("Ping", (1, 2))
        limit = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (0, limit[1]))
        call("Remove", (1, "run"), (2, 1))
        Path("tokens").write_text(lines)
        eventually(lambda: "Too many open files" in Path("log").read_text())
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limit)
        eventually(lambda: "read 1 tokens" in Path("log").read_text())
        run.save({"w": np.ones(1)}, 2)
        time.sleep(1.1)
        with pytest.raises(ckptd.Denied):
            other.load()


def test_too_many_tensors(call):
    session = begin(call).get(1)

    def declare_millions():
        for page in range(1000):
            call("Declare", (1, session), *(shard(f"{page}.{at}", 0) for at in range(5000)))

    with refused("--metadata-memory"):
        declare_millions()


def test_too_many_sessions(call):
    with refused("no room for another session"):
        [call("BeginProbe") for _ in range(100_000)]


def test_a_link_that_announces_a_huge_message_or_none(call):
    (port,) = (one.get(3) for one in call("BeginProbe").messages(3) if one.get(1) == b"tcp")
    silent = [socket.create_connection(("127.0.0.1", port), 20) for _ in range(600)]
    with socket.create_connection(("127.0.0.1", port), 20) as link:
        link.sendall(struct.pack("<I", 2**32 - 1))
        assert link.recv(1) == b""
    assert silent[0].recv(1) == b""
    for link in silent:
        link.close()


def tensor(shape):
    return json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()


@pytest.mark.parametrize(
    ("header", "length", "why"),
    [
        (b"{}", 2**63, "header"),
        (b"{}", 100_000_001, "header"),
        (b'{"__metadata__":' + b"[" * 5_000_000, None, "deep"),
        (tensor([1] * 65), None, "64"),
        (tensor([2**32, 2**32, 1]), None, "large"),
    ],
    ids=["overflow", "header", "nesting", "dimensions", "wrap"],
)
def test_a_safetensors_file_past_a_limit(capped, tmp_path, header, length, why):
    with open(tmp_path / "bad.safetensors", "wb") as file:
        file.write(struct.pack("<Q", length or len(header)) + header + b"\0")
        if length:
            file.truncate(200_000_000)
    command = [*CAPPED, *CKPT, "push", file.name, f"{capped.url}/pushed"]
    pushed = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert (pushed.returncode, why in pushed.stderr) == (1, True), pushed.stderr


def test_a_state_is_nested_as_deep_as_is_allowed_and_no_deeper(capped):
    script = """
import sys, numpy, ckptd
with ckptd.open(sys.argv[1]) as run:
    for step, state in enumerate([numpy.ones(1), 1.5]):
        for _ in range(100):
            state = [state]
        run.save(state, step)
        assert str(run.load()) == str(state)
    for _ in range(100_000):
        state = [state]
    run.save(state, 2)
"""
    command = [*CAPPED, sys.executable, "-c", script, f"{capped.url}/deep"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    saved = subprocess.run(command, capture_output=True, text=True, timeout=20, env=environment)
    assert "nested over 100 deep" in saved.stderr.splitlines()[-1]
    assert len(ckpt("ls", f"{capped.url}/deep")["checkpoints"]) == 2


def test_names_stay_text(capped):
    name, url = '\x1b[2J\n\u202e\x9b../"x"', f'{capped.url}/a"b/%s/$(c)/é'
    state = {name: np.ones(1), "n" * 16384: np.ones((1,) * 32)}
    with ckptd.open(url) as run:
        run.save(state, 1)
        assert_same(run.load(), state)
    assert name.replace("/", "%2F") in [one["name"] for one in ckpt("show", url)["tensors"]]
    shown = subprocess.run([*CKPT, "show", url], capture_output=True, text=True, timeout=20).stdout
    assert "[2J" in shown
    assert all(line.isprintable() for line in shown.split("\n"))


def test_the_corpus_of_state_trees():
    with tarfile.open(Path(__file__).parents[2] / "fuzz/corpus/trees.tar.gz") as corpus:
        inputs = [corpus.extractfile(one).read() for one in corpus if one.isfile()]
    assert len(inputs) > 50
    assert set(fuzz_trees.load(fuzz_trees.SOUND)) == set("abcsv")
    for data in inputs:
        fuzz_trees.check(data)
