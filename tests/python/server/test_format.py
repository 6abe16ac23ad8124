"""Stores of every format version open whole, and docs/format.md is enough to read one."""

import hashlib
import json
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

import ckptd
import golden
from support import CKPTD, Server, assert_same, ckpt, on_ranks
from wire import Message, encode, packed

MAGIC = b"ckptdMAN"


@pytest.fixture(params=golden.STORES, ids=lambda path: path.name)
def store(request, tmp_path):
    subprocess.run(["tar", "-xf", request.param, "-C", tmp_path, "--no-same-owner"], check=True)
    return [tmp_path / name for name in golden.DIRECTORIES]


def load_sharded(url):
    with ckptd.open(url) as run:
        return run.load()


def test_the_format_that_is_written_has_a_golden_store(server, tmp_path):
    version = json.loads((tmp_path / "store/ckptd.json").read_text())["format_version"]
    assert [path.name for path in golden.STORES] == [f"v{n + 1}.tar.gz" for n in range(version)]


def test_a_golden_store_opens_whole(store, tmp_path):
    with Server(store) as server:
        url = f"{server.url}/{golden.RUN}"
        listed = ckpt("ls", url)["checkpoints"]
        assert [(one["step"], one["pinned"]) for one in listed] == [(2, True), (3, False)]
        with ckptd.open(url) as run:
            for step in (2, 3):
                assert_same(run.load(step), golden.state(step))
            run.save(golden.state(4), 4)
            assert_same(run.load(), golden.state(4))
        for rank, loaded in enumerate(on_ranks(2, load_sharded, f"{server.url}/sharded")):
            assert_same(loaded, {"grid": torch.arange(12).reshape(3, 4), "own": rank})
        ckpt("pull", f"{server.url}/pushed", tmp_path / "pulled")
        pulled = {path.name: path.read_bytes() for path in (tmp_path / "pulled").iterdir()}
        assert pulled == golden.model_files()


def digest(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def root_of(data):
    length, root_digest, magic = struct.unpack("<Q16s8s", data[-32:])
    root = data[-32 - length : -32]
    assert (data[:8], magic, digest(root)) == (MAGIC, MAGIC, root_digest)
    return root


def read_shards(path, directories):
    """Yields each shard's name, offset, size and bytes, by the documented format alone."""
    data = path.read_bytes()
    root = Message(root_of(data))
    packs = {pack.stem: pack for one in directories for pack in one.glob("packs/*.pack")}
    files = [packs[pack.get(1).hex()].read_bytes() for pack in root.messages(8)]
    for ref in root.messages(9):
        part = data[ref.get(1) :][: ref.get(2)]
        assert digest(part) == ref.get(3)
        for shard in Message(part).messages(1):
            content = b"".join(files[e.get(1)][e.get(2) :][: e.get(3)] for e in shard.messages(9))
            blocks = b"".join(
                digest(content[at : at + 65536]) for at in range(0, len(content), 65536)
            )
            assert data[root.get(10) + 16 * shard.get(10) :].startswith(blocks)
            assert digest(blocks) == shard.get(8)
            yield (
                shard.get(1).decode(),
                packed(shard.get(6, b"")),
                packed(shard.get(7, b"")),
                content,
            )


def test_a_reader_written_from_the_docs_reads_it(store):
    def shards(run, step):
        key = hashlib.sha256(run.encode()).hexdigest()[:32]
        (path,) = store[0].glob(f"manifests/{key}-{step}-*.manifest")
        return list(read_shards(path, store))

    found = {name: content for name, _, _, content in shards(golden.RUN, 3)}
    for name in ("frozen", "large"):
        assert found[name] == golden.state(3)[name].tobytes()
    grid = np.zeros((3, 4), np.int64)
    for name, offset, size, content in shards("sharded", 7):
        if name == "grid":
            box = tuple(slice(at, at + count) for at, count in zip(offset, size, strict=True))
            grid[box] = np.frombuffer(content, np.int64).reshape(size)
    assert grid.tolist() == np.arange(12).reshape(3, 4).tolist()


@pytest.mark.parametrize("newer", ["store", encode((1, 1000)), encode((2, "a feature"))])
def test_a_store_from_a_newer_version_is_refused_untouched(store, newer):
    if newer == "store":
        identity = store[1] / "ckptd.json"
        identity.write_text(json.dumps(json.loads(identity.read_text()) | {"format_version": 1000}))
    else:
        path = max(store[0].glob("manifests/*.manifest"))
        data = path.read_bytes()
        root = root_of(data) + newer
        path.write_bytes(data + root + struct.pack("<Q", len(root)) + digest(root) + MAGIC)
    for litter in ("manifests/left.tmp", f"packs/{'0' * 32}.pack"):  # Start-up would delete these.
        (store[0] / litter).write_text("")

    def contents():
        files = (path for one in store for path in Path(one).rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    before = contents()
    command = [*CKPTD, "--data-dir", ",".join(map(str, store)), "--listen", "127.0.0.1:0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 2
    assert "use a newer ckptd" in refused.stderr
    assert contents() == before
