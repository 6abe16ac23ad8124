"""What the hardware does with nothing in the way. Each function returns seconds."""

from __future__ import annotations

import errno
import mmap
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

CHUNK = 4 << 20
MESSAGE = 1 << 20  # Of a raw stream. It stays in the core's cache, which real bytes cannot.


def _side_by_side(jobs: Sequence[Callable[[], object]]) -> float:
    """The calls that they make all release the GIL."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        began = time.perf_counter()
        for job in [pool.submit(job) for job in jobs]:
            job.result()
        return time.perf_counter() - began


def _buffer(size: int = CHUNK) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer[:] = os.urandom(size)
    return buffer


def pinned_copy(size: int, to_host: bool) -> float:
    host = torch.empty(64 * CHUNK, dtype=torch.uint8, pin_memory=True)
    gpu = host.cuda()
    began = time.perf_counter()
    for _ in range(size // len(host)):
        host.copy_(gpu, non_blocking=True) if to_host else gpu.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * size / (size - size % len(host))


def loopback(size: int, streams: int) -> float:
    def move(call: Callable[[mmap.mmap], object], buffer: mmap.mmap) -> None:
        for _ in range(size // streams // MESSAGE):
            call(buffer)

    def receive(end: socket.socket, buffer: mmap.mmap) -> None:
        end.recv_into(buffer, MESSAGE, socket.MSG_WAITALL)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        pairs = [
            (socket.create_connection(listener.getsockname()), listener.accept()[0])
            for _ in range(streams)
        ]
    try:
        calls = [call for near, far in pairs for call in (near.sendall, partial(receive, far))]
        return _side_by_side([partial(move, call, _buffer(MESSAGE)) for call in calls])
    finally:
        for near, far in pairs:
            near.close()
            far.close()


def raw_files(folder: Path, size: int, threads: int, write: bool, on_disk: bool) -> float:
    """Each thread has a file of its own. On a disk it is preallocated, and opened with O_DIRECT."""
    chunks = size // threads // CHUNK

    def move(path: Path, buffer: mmap.mmap) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | (os.O_DIRECT if on_disk else 0))
        try:
            if write and on_disk:
                os.posix_fallocate(fd, 0, chunks * CHUNK)
            for at in range(chunks):
                if (os.pwritev if write else os.preadv)(fd, [buffer], at * CHUNK) != CHUNK:
                    raise OSError(errno.EIO, "a short read or write", str(path))
            if write:
                os.fdatasync(fd)
        finally:
            os.close(fd)

    seconds = _side_by_side([partial(move, folder / str(at), _buffer()) for at in range(threads)])
    return seconds * size / (chunks * CHUNK * threads)
