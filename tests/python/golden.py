"""What the golden stores hold. As a program, it makes the store of a new format version:

    python tests/python/golden.py tests/golden/v3.tar.gz

A store that has been released is never made again, and what it holds is never changed here.
"""

import hashlib
import json
import os
import struct
import sys
import tarfile
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch

import ckptd
from support import Server, ckpt, on_ranks

STORES = sorted(Path(__file__).parents[1].glob("golden/v*.tar.gz"))
DIRECTORIES = ("disk0", "disk1")
RUN = "team/modèle"


def state(step):
    """The large arrays are of several blocks. One outlives its step, and the other leaves a gap."""
    return {
        "frozen": np.arange(100_000, dtype=np.float32) % 7,
        "large": np.full(5_000_000 if step == 3 else 300_000, step, np.uint8),
        "model": OrderedDict(w=torch.arange(6.0).reshape(2, 3).bfloat16() * step, e=torch.ones(0)),
        "sparse": torch.eye(2).to_sparse(),
        "odd/keys": {1: np.array(1j * step), "1": [np.arange(2, dtype=">i2"), b"\0"]},
        "plain": (None, 2**70, float("inf"), {"é"}, np.float16(step)),
    }


def floats():
    """Since version 2: bytes of each kind of block, with escapes, and with a tail in the last."""

    def words(count):
        noise = np.frombuffer(hashlib.shake_128(b"golden").digest(4 * count), "<u4")
        exponents = 115 + (noise >> 23) % 7 + 20 * (noise % 29 == 0)
        return (noise & 0x807FFFFF | exponents << 23).astype("<u4")

    arrays = {
        "bf16": (words(33_000) >> 16).astype("<u2"),
        "f32": words(1001),
        "widened": words(1001) & 0xFFFF0000,
        "zeroes, then noise": np.frombuffer(
            bytes(65536) + hashlib.shake_128(b"raw").digest(1000), np.uint8
        ),
    }
    return {name: array.view(np.uint8) for name, array in arrays.items()}


def changing(step):
    """Since version 2: a chain with escapes, a block that changes whole, and an odd length."""
    noise = np.resize(np.frombuffer(hashlib.shake_128(b"chain").digest(4099), np.uint8), 600_001)
    values = noise.copy()
    for one in range(2, step + 1):
        values[one::190] += 1
        values[one::3001] ^= noise[one + 1 :: 3001] | 1
        values[-1] += 1
    if step >= 3:
        values[65536:131072] = noise[:65536]
    return {"w": values}


def model_files():
    header = json.dumps({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    return {
        "model.safetensors": struct.pack("<Q", len(header)) + header + b"\0<\0@",
        "config.json": b'{"model_type": "golden"}\r\n',
    }


def _save_sharded(url):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    grid = distribute_tensor(
        torch.arange(12).reshape(3, 4), init_device_mesh("cpu", (2,)), [Shard(1)]
    )
    with ckptd.open(url) as run:
        run.save({"grid": grid, "own": ckptd.PerRank(run.rank, on_resize="keep")}, 7)


def _make(folder, archive):
    with Server([folder / name for name in DIRECTORIES]) as server:
        with ckptd.open(f"{server.url}/{RUN}") as run:
            for step in (1, 2, 3):
                run.save(state(step + (step == 2) * 2), step)
                if step == 2:
                    run.save(state(2), 2, overwrite=True)
        ckpt("rm", f"{server.url}/{RUN}@1")
        ckpt("pin", f"{server.url}/{RUN}@2")
        with ckptd.open(f"{server.url}/floats", compression="on") as run:
            run.save(floats(), 1)
        with ckptd.open(f"{server.url}/chain", deltas=True, keep_last=2) as run:
            for step in (1, 2, 3):
                run.save(changing(step), step)
        on_ranks(2, _save_sharded, f"{server.url}/sharded")
        (folder / "model").mkdir()
        for name, data in model_files().items():
            (folder / "model" / name).write_bytes(data)
        ckpt("push", folder / "model", f"{server.url}/pushed")
    with tarfile.open(archive, "x:gz") as tar:
        for name in DIRECTORIES:
            tar.add(name)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The store records its directories' paths.
        _make(Path(), target)
