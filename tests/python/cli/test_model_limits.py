"""push and pull with little memory or few descriptors."""

import json
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptd
from support import CKPT, ckpt

# Threads' stacks count as data. A tree of any JSON below would take several times this.
LITTLE_MEMORY = f"--data={200 << 20}"
MANY = 6_000_000


def limited(limit, *arguments):
    """The exit status, and the error if there is one."""
    command = ["prlimit", limit, f"--stack={1 << 20}", "--core=0", *CKPT, *arguments, "--json"]
    ended = subprocess.run(command, capture_output=True, timeout=120)
    return ended.returncode, json.loads(ended.stdout).get("error", {})


def write_header(header):
    Path("m.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)


@pytest.mark.parametrize(
    ("start", "repeated", "cause"),
    [
        (b'{"w":[', b"{},", "no dtype"),
        (b'{"w":{"extra":[', b"{},", "not JSON"),
        (b'{"w":{"dtype":"U8","shape":[', b"1,", "not JSON"),
        (b'{"__metadata__":{', b'"":"",', "not JSON"),
        (b"{", b"\n\n", "not JSON"),
    ],
)
def test_a_malformed_header_is_refused(url, start, repeated, cause):
    write_header(start + repeated * (MANY // 2) + b"?")
    status, error = limited(LITTLE_MEMORY, "push", "m.safetensors", url)
    assert (status, cause in error["message"]) == (1, True), error


def test_a_large_header_is_converted(url):
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    metadata = {"picture": "x" * MANY}
    write_header(
        json.dumps({"__metadata__": metadata} | dict.fromkeys(range(9999), entry)).encode()
    )
    assert limited(LITTLE_MEMORY, "push", "m.safetensors", url) == (0, {})
    assert limited(LITTLE_MEMORY, "pull", url, "out", "--dtype", "f16") == (0, {})
    header = json.loads(Path("out/m.safetensors").read_bytes()[8:])
    assert header.pop("__metadata__") == metadata
    assert list(header.values()) == [entry | {"dtype": "F16"}] * 9999


def test_a_malformed_index_or_config_is_refused(url):
    text = b'{"dtype":[' + b"{}," * (MANY // 2)
    Path("in").mkdir()
    Path("in/model.safetensors.index.json").write_bytes(text)
    failures = [limited(LITTLE_MEMORY, "push", "in", url)]
    Path("in/model.safetensors.index.json").rename("in/config.json")
    save_file({"w": np.ones(1)}, "in/model.safetensors")
    ckpt("push", "in", url)
    failures.append(limited(LITTLE_MEMORY, "pull", url, "out", "--dtype", "f16"))
    for status, error in failures:
        assert (status, "not JSON" in error["message"]) == (1, True), error

    with open("in/model.safetensors.index.json", "wb") as file:
        file.truncate(1 << 30)
    status, error = limited(LITTLE_MEMORY, "push", "in", url)
    assert (status, "the limit" in error["message"]) == (1, True), error


def test_too_little_memory_is_temporary(url):
    write_header(json.dumps({"__metadata__": {"picture": "x" * 90_000_000}}).encode())
    status, error = limited(LITTLE_MEMORY, "push", "m.safetensors", url)
    assert (status, error["code"], "memory" in error["message"]) == (4, "unavailable", True)


def test_too_few_descriptors_are_temporary(url):
    with ckptd.open(url) as run:
        run.save({"w": np.ones(1)}, 0)
    status, error = limited("--nofile=6", "pull", url, "out")
    assert (status, error["code"], "descriptors" in error["message"]) == (4, "unavailable", True)
    assert not Path("out").exists()
