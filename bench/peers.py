"""Other ways to save a GPU state to files and to load it, each at the best of its own settings."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.utils.serialization import config

State = dict[str, torch.Tensor]
Load = Callable[[State, Path], None]  # Into the state's tensors, as a restore does.

SHARDS = 8
THREADS = os.cpu_count() or 1


def sync_and_forget(folder: Path, forget: bool = False) -> None:
    """Makes the files durable, and with `forget` drops them from the page cache."""
    for path in (*folder.iterdir(), folder):
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        if forget:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def _fill(state: State, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        state[name].copy_(tensor)


def _files(folder: Path) -> list[str]:
    return sorted(map(str, folder.iterdir()))


def _torch_save(state: State, folder: Path) -> None:
    config.save.compute_crc32 = False
    config.save.use_pinned_memory_for_d2h = True
    torch.save(state, folder / "state.pt")


def _torch_load(state: State, folder: Path) -> None:
    _fill(state, torch.load(folder / "state.pt", map_location="cpu", mmap=True).items())


def _safetensors_save(state: State, folder: Path) -> None:
    save_file = importlib.import_module("safetensors.torch").save_file
    shards: list[State] = [{} for _ in range(SHARDS)]
    for name in sorted(state, key=lambda name: -state[name].nbytes):
        min(shards, key=lambda shard: sum(one.nbytes for one in shard.values()))[name] = state[name]
    for at, shard in enumerate(shards):
        save_file(shard, folder / f"{at}.safetensors")


def _safetensors_load(state: State, folder: Path) -> None:
    load_file = importlib.import_module("safetensors.torch").load_file
    for path in _files(folder):
        _fill(state, load_file(path, device="cuda").items())


def _fastsafetensors_load(state: State, folder: Path) -> None:
    make = importlib.import_module("fastsafetensors").SafeTensorsFileLoader
    loader = make(None, "cuda:0", max_threads=THREADS, nogds=not Path("/dev/nvidia-fs0").exists())
    loader.add_filenames({0: _files(folder)})
    buffers = loader.copy_files_to_device()
    _fill(state, ((name, buffers.get_tensor(name)) for name in loader.get_keys()))
    torch.cuda.synchronize()
    buffers.close()
    loader.close()


def _streamer_load(state: State, folder: Path) -> None:
    os.environ.setdefault("RUNAI_STREAMER_CONCURRENCY", str(THREADS))
    with importlib.import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_files(_files(folder), device="cuda:0", owned=False)
        _fill(state, streamer.get_tensors())
        torch.cuda.synchronize()


def _instanttensor_load(state: State, folder: Path) -> None:
    safe_open = importlib.import_module("instanttensor").safe_open
    with safe_open(_files(folder), framework="pt", device=0, copy=False) as files:
        _fill(state, files.tensors())


def _dcp_save(state: State, folder: Path) -> None:
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=SHARDS))


def _dcp_load(state: State, folder: Path) -> None:
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))


@dataclass
class Format:
    name: str
    save: Callable[[State, Path], None]
    loads: dict[str, Load]


FORMATS = (
    Format(
        "safetensors",
        _safetensors_save,
        {
            "safetensors": _safetensors_load,
            "fastsafetensors": _fastsafetensors_load,
            "Run:ai Model Streamer": _streamer_load,
            "InstantTensor": _instanttensor_load,
        },
    ),
    Format("torch.save", _torch_save, {"torch.load": _torch_load}),
    Format("DCP", _dcp_save, {"DCP": _dcp_load}),
)
