"""Stores of every format version open whole, and docs/format.md is enough to read one."""

import hashlib
import json
import shutil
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


def version_of(store):
    return json.loads((store[0] / "ckptd.json").read_text())["format_version"]


def load_sharded(url):
    with ckptd.open(url) as run:
        return run.load()


def test_the_format_that_is_written_has_a_golden_store(server, tmp_path):
    version = version_of([tmp_path / "store"])
    assert [path.name for path in golden.STORES] == [f"v{n + 1}.tar.gz" for n in range(version)]


def test_a_golden_store_opens_whole(store, tmp_path):
    version = version_of(store)
    with Server(store) as server:
        if version >= 2:
            with ckptd.open(f"{server.url}/floats") as run:
                assert_same(run.load(), golden.floats())
            with ckptd.open(f"{server.url}/chain") as run:
                for step in (2, 3):
                    assert_same(run.load(step), golden.changing(step))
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


def test_a_golden_store_gains_a_disk_and_gives_up_its_own(store, tmp_path):
    (new := tmp_path / "new").mkdir()
    with Server(store) as server:
        ckpt("disks", server.url, "--add", new)
    with Server(store) as server:
        for old in store:
            left = ckpt("disks", server.url, "--retire", old)["disks"]
        assert [(one["directory"], one["manifests"]) for one in left] == [(str(new), True)]
    for old in store:
        assert list(old.glob("*/*")) == []
        shutil.rmtree(old)
    with Server(new) as server, ckptd.open(f"{server.url}/{golden.RUN}") as run:
        assert [(one.step, one.pinned) for one in run.checkpoints()] == [(2, True), (3, False)]
        for step in (2, 3):
            assert_same(run.load(step), golden.state(step))


def digest(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def root_of(data):
    length, root_digest, magic = struct.unpack("<Q16s8s", data[-32:])
    root = data[-32 - length : -32]
    assert (data[:8], magic, digest(root)) == (MAGIC, MAGIC, root_digest)
    return root


def decode(stored, length):
    if len(stored) == length:
        return stored
    kind, base = stored[:2]
    if kind == 0:
        return bytes(length)
    body = length // 128 * 128
    count = body // (2 if kind == 1 else 4)
    sizes = [16, 2 * count if kind == 2 else 0, count, count * 3 // 8, length - body]
    _, lowers, fractions, codes, tail, escapes = np.split(
        np.frombuffer(stored, np.uint8), np.cumsum(sizes)
    )
    planes = np.unpackbits(codes, bitorder="little").reshape(-1, 3, 32).astype(np.uint16)
    codes = (planes[:, 0] | planes[:, 1] << 1 | planes[:, 2] << 2).ravel()
    exponents = base + codes
    exponents[codes == 7] = escapes[: np.count_nonzero(codes == 7)]
    fractions = fractions.astype(np.uint16)
    halves = fractions >> 7 << 15 | exponents << 7 | fractions & 127
    if kind != 1:
        halves = np.stack([lowers.view("<u2") if kind == 2 else 0 * halves, halves], axis=1)
    return halves.astype("<u2").tobytes() + tail.tobytes()


def read_extent(pack, extent, kinds):
    at, left, content = extent.get(2), extent.get(3), b""
    for size in packed(extent.get(4, b"")):
        length = min(left, 65536)
        kinds.add("raw" if size == length else pack[at])
        content += decode(pack[at : at + size], length)
        at, left = at + size, left - length
    return content + pack[at : at + left]


def record_values(record, length, changes, escapes, kinds):
    words = (length + 1) // 2
    low = (words // changes).bit_length() - 1
    sizes = changes + ((words - 1) >> low), changes * (4 + low), 16 * escapes
    ends = np.cumsum([-(-bits // 32) * 4 for bits in sizes])
    kinds.add("every word" if (whole := ends[2] > 32768 or ends[2] >= length) else "list")
    if whole:
        return record[:length]
    marks, fields, escaped, _ = np.split(record, ends)
    bits = np.unpackbits(fields, bitorder="little")[: sizes[1]].reshape(changes, -1)
    fields = bits @ (1 << np.arange(4 + low))
    highs = np.flatnonzero(np.unpackbits(marks, bitorder="little")) - np.arange(changes)
    values = np.array([*range(12), 15, 31, 63, 127])[fields % 16]
    values[values == 0] = escaped.view("<u2")[:escapes]
    block = np.zeros(words, "<u2")
    block[highs << low | fields >> 4] = values
    return block.view(np.uint8)[:length]


def patched(content, stored, segment_sizes, kinds):
    result = np.frombuffer(content, np.uint8).copy()
    segments = np.split(np.frombuffer(stored, np.uint8), np.cumsum(segment_sizes))
    for start in range(0, len(result), 65536):
        block, segment = result[start : start + 65536], segments[start >> 24]
        if len(segment):
            offset, changes, escapes = struct.unpack_from("<IHH", segment, start // 65536 % 256 * 8)
            if changes:
                block ^= record_values(segment[offset:], len(block), changes, escapes, kinds)
    return result.tobytes()


def block_digests(content):
    return b"".join(digest(content[at : at + 65536]) for at in range(0, len(content), 65536))


def read_shards(path, directories, kinds):
    """Yields each shard's name, offset, size and bytes, by the documented format alone."""
    data = path.read_bytes()
    root = Message(root_of(data))
    packs = {pack.stem: pack for one in directories for pack in one.glob("packs/*.pack")}
    files = [packs[pack.get(1).hex()].read_bytes() for pack in root.messages(8)]

    def read(shard):
        content = b"".join(read_extent(files[e.get(1)], e, kinds) for e in shard.messages(9))
        assert data[root.get(10) + 16 * shard.get(10) :].startswith(block_digests(content))
        assert digest(block_digests(content)) == shard.get(8)
        return content

    for ref in root.messages(9):
        part = data[ref.get(1) :][: ref.get(2)]
        assert digest(part) == ref.get(3)
        for shard in Message(part).messages(1):
            content = read(shard)
            for one in shard.messages(11):
                if one.get(1) == digest(block_digests(content)):
                    content = patched(content, read(one.messages(4)[0]), packed(one.get(3)), kinds)
                    assert digest(block_digests(content)) == one.get(2)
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
        return list(read_shards(path, store, kinds))

    kinds = set()
    if version_of(store) >= 2:
        found = {name: content for name, _, _, content in shards("floats", 1)}
        for name, array in golden.floats().items():
            assert found[name] == array.tobytes()
        found = {name: content for name, _, _, content in shards("chain", 3)}
        assert found["w"] == golden.changing(3)["w"].tobytes()
        assert kinds == {"raw", 0, 1, 2, 3, "list", "every word"}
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
        for copy in store[0].parent.glob(f"*/manifests/{path.name}"):
            copy.write_bytes(data + root + struct.pack("<Q", len(root)) + digest(root) + MAGIC)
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
