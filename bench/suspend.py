"""Suspending and resuming an inference process with an arena, beside the driver's own checkpoint.

A suspend counts until the driver has let go of the GPU, and a resume until the arena is filled.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import ckptd
from harness import Figures, ckpt, memory_mib, serve

WIDTH, INNER = 4096, 14336


class Inference:
    """Llama 3 8B's feed-forward layers, as many as make up the size, in a CUDA graph."""

    def __init__(self, gib: float) -> None:
        self.arena = ckptd.Arena()
        count = math.ceil(gib * 2**30 / (4 * WIDTH * INNER))
        with self.arena.use():
            self.weights = [
                torch.empty(WIDTH, INNER, dtype=torch.bfloat16, device="cuda")
                for _ in range(2 * count)
            ]
        self.retrain()
        self.given = torch.randn(8, WIDTH, dtype=torch.bfloat16, device="cuda")
        self.forward()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.result = self.forward()

    def forward(self) -> torch.Tensor:
        values = self.given
        for up, down in zip(self.weights[::2], self.weights[1::2], strict=True):
            values = torch.nn.functional.rms_norm(values + (values @ up).relu() @ down.T, (WIDTH,))
        return values

    def retrain(self) -> None:
        for matrix in self.weights:
            matrix.normal_(std=0.01)

    def answer(self) -> str:
        self.result.zero_()
        self.graph.replay()
        if not self.result.isfinite().all() or not self.result.any():
            raise RuntimeError("the output is not one that depends on the weights")
        return hashlib.sha256(self.result.view(torch.uint8).cpu().numpy().tobytes()).hexdigest()

    def suspend(self, url: str) -> ckptd.Report:
        return self.arena.suspend(url)

    def resume(self) -> ckptd.Report:
        return self.arena.resume()

    def holdings(self) -> dict[str, float]:
        free, total = torch.cuda.mem_get_info()
        return {
            "GPU MiB": (total - free) / 2**20,
            "host MiB": memory_mib(os.getpid(), "VmRSS"),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }


def obey(pipe: Connection, gib: float) -> None:
    inference = Inference(gib)
    while True:
        name, *arguments = pipe.recv()
        pipe.send(getattr(inference, name)(*arguments))


def gpu_processes() -> int:
    """Not by id, since in a container nvidia-smi shows the host's."""
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return len(subprocess.check_output(query).split())


class Worker:
    """The inference process, seen from outside."""

    def __init__(self, pid: int, pipe: Connection) -> None:
        self.pid, self._pipe = pid, pipe

    def __call__(self, *call: object) -> Any:
        self._pipe.send(call)
        return self._pipe.recv()

    def cycle(
        self, figures: Figures, name: str, url: str | None, meanwhile: Callable[[], object] = tuple
    ) -> None:
        """With no URL, it is the driver's checkpoint alone."""
        answer, listed = self("answer"), gpu_processes()
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # Resets the peak.
        before, began = memory_mib(self.pid, "VmRSS"), time.perf_counter()
        report = self("suspend", url) if url else None
        ckpt("suspend", str(self.pid))
        figures.samples[f"{name}: suspend, s"].append(time.perf_counter() - began)
        if gpu_processes() != listed - 1:
            raise RuntimeError("nvidia-smi still lists the process")
        meanwhile()

        began = time.perf_counter()
        ckpt("resume", str(self.pid))
        if url:
            self("resume")
        figures.samples[f"{name}: resume, s"].append(time.perf_counter() - began)
        growth = memory_mib(self.pid, "VmHWM") - before
        figures.samples[f"{name}: host memory added, GiB"].append(growth / 1024)
        if report:
            figures.samples[f"{name}: of the suspend, the arena, s"].append(report.seconds)
            figures.samples[f"{name}: sent, GiB"].append(report.bytes_sent / 2**30)
            figures.samples[f"{name}: outside the arena, GiB"].append(report.bytes_outside / 2**30)
        if self("answer") != answer:
            raise RuntimeError(f"{name}: the output has changed")


@contextlib.contextmanager
def start_worker(gib: float) -> Iterator[Worker]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=obey, args=(theirs, gib))
    process.start()
    theirs.close()
    try:
        yield Worker(process.pid or 0, ours)
    finally:
        process.kill()
        process.join()


def on_tmpfs(worker: Worker, figures: Figures) -> None:
    """Ten cycles, three of them with new weights."""
    held = []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, serve(Path(folder)) as server:
        for cycle in range(10):
            if fresh := cycle % 4 == 0:
                worker("retrain")
            worker.cycle(figures, "tmpfs" if fresh else "tmpfs, repeated", server.url)
            held.append(worker("holdings"))
        left = len(ckpt("ls", server.url)["checkpoints"])
    figures.at_most("checkpoints left by ten cycles", left, 1)
    for what, most in (("GPU MiB", 0), ("host MiB", 32), ("descriptors", 0)):
        figures.at_most(
            f"{what} added from the first to the last", held[-1][what] - held[0][what], most
        )


def on_disk(worker: Worker, figures: Figures, scratch: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, serve(Path(folder)) as server:
        for _ in range(rounds):
            worker("retrain")
            worker.cycle(figures, "disk", server.url, server.restart)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", help="scratch files for the disk go under it")
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="on disk, and for the driver")
    options = parser.parse_args()
    gpu = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])
    print(f"\nOn the {gpu.decode().splitlines()[0]}, {options.gib:g} GiB of weights")
    figures = Figures()
    with start_worker(options.gib) as worker:
        on_tmpfs(worker, figures)
        on_disk(worker, figures, options.dir, options.rounds)
        for _ in range(options.rounds):
            worker.cycle(figures, "driver alone", None)
    figures.show()
    for way, most in (("suspend", 1 / 3), ("resume", 1 / 2)):
        ours, drivers = (figures.median(f"{name}: {way}, s") for name in ("tmpfs", "driver alone"))
        figures.at_most(f"{way} on tmpfs / the driver's", ours / drivers, round(most, 3))
    for name, most in (("tmpfs, repeated: suspend, s", 1), ("disk: host memory added, GiB", 1.5)):
        figures.at_most(name, figures.median(name), most)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
