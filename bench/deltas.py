"""deltas.py DIR: a trainer that publishes differences to a store in DIR, and a follower.

The weights are bf16. AdamW trains an eighth as many f32 values, and each of its tensors stands for
eight of the weights, rotated by different amounts, since the whole optimizer would not fit the GPU.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import ckptd
from harness import Figures, memory_mib, serve

SHAPE = (4096, 7168)
COPIES = 8
Weights = dict[str, torch.Tensor]


def make_weights(count: int) -> Weights:
    return {str(at): torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda") for at in range(count)}


def checksum(weights: Weights) -> int:
    return hash(tuple(int(one.view(torch.int64).sum()) for one in weights.values()))


class HostMemory:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._before = memory_mib(os.getpid(), "VmRSS")

    def added_gib(self) -> float:
        return (memory_mib(os.getpid(), "VmHWM") - self._before) / 1024


class Trainer:
    def __init__(self, count: int) -> None:
        self.weights = make_weights(count)
        self._values = [
            torch.nn.Parameter(torch.randn(SHAPE, device="cuda") * 0.02)
            for _ in range(0, count, COPIES)
        ]
        self._optimizer = torch.optim.AdamW(self._values, lr=1e-6, fused=True)
        for _ in range(30):
            self.step()

    def step(self) -> int:
        """Returns how many values have changed."""
        for one in self._values:
            one.grad = torch.randn_like(one)
        self._optimizer.step()
        changed = torch.zeros((), dtype=torch.int64, device="cuda")
        for at, weight in enumerate(self.weights.values()):
            new = self._values[at // COPIES].detach().bfloat16().roll(at % COPIES * 1009)
            changed += torch.count_nonzero(new != weight)
            weight.copy_(new)
        return int(changed)


def follow(url: str, count: int, trainer: Connection) -> None:
    weights = make_weights(count)
    checksum(weights)
    memory = HostMemory()
    with ckptd.open(url) as run:
        while order := trainer.recv():
            how, step = order
            began = time.perf_counter()
            update = run.fetch(weights, step) if how == "update" else None
            fetched = time.perf_counter()
            update.apply() if update else run.restore(weights, step)
            times = fetched - began, time.perf_counter() - fetched
            trainer.send((*times, checksum(weights), memory.added_gib()))


def measure(url: str, count: int, figures: Figures) -> None:
    spawn = multiprocessing.get_context("spawn")
    follower, theirs = spawn.Pipe()
    spawn.Process(target=follow, args=(url, count, theirs), daemon=True).start()
    theirs.close()
    trainer = Trainer(count)
    sums: dict[int, int] = {}
    checksum(trainer.weights)

    def ask(how: str, step: int) -> tuple[float, float, float]:
        follower.send((how, step))
        fetch, apply, found, added = follower.recv()
        if found != sums[step]:
            raise RuntimeError(f"the follower has other weights than step {step}")
        return fetch, apply, added

    memory = HostMemory()
    with ckptd.open(url, deltas=True) as run:
        for step in range(1, 100):
            changed, sums[step] = trainer.step(), checksum(trainer.weights)
            began = time.perf_counter()
            report = run.save(trainer.weights, step)
            whole = report.bytes_sent >= report.bytes / 2
            figures.samples["full save, s" if whole else "save, s"].append(
                time.perf_counter() - began
            )
            if step == 1:
                ask("restore", step)
                continue
            fetch, pause, added = ask("update", step)
            figures.samples["fetch, s"].append(fetch)
            figures.samples["pause, ms"].append(pause * 1e3)
            if whole:
                break
            figures.samples["until captured, s"].append(report.seconds_to_capture)
            figures.samples["values changed, %"].append(200 * changed / report.bytes)
            figures.samples["bits for each"].append(8 * report.bytes_on_link / changed)
    figures.samples["differences in the chain"].append(step - 2)
    figures.samples["host memory added by the trainer, GiB"].append(memory.added_gib())
    figures.samples["host memory added by the follower, GiB"].append(added)
    for _ in range(3):
        for name, which in (("plain load, s", 1), ("worst load, s", step - 1)):
            figures.samples[name].append(ask("restore", which)[1])
    follower.send(None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensors", type=int, default=272, help="the default makes 16 GB")
    options = parser.parse_args()
    figures = Figures()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, serve(Path(folder)) as server:
        measure(server.url, options.tensors, figures)
    print(f"\nDifferences on the {torch.cuda.get_device_name()}, in {options.folder}:")
    figures.show()
    figures.at_most("bits for each changed value", max(figures.samples["bits for each"]), 16)
    longest = max(0.25, figures.median("full save, s") / 20)
    figures.at_most("save, s", figures.median("save, s"), round(longest, 3))
    figures.at_most("longest pause, ms", max(figures.samples["pause, ms"]), 50)
    for side in ("trainer", "follower"):
        name = f"host memory added by the {side}, GiB"
        figures.at_most(name, figures.median(name), 0.5)
    worst = figures.median("worst load, s") / figures.median("plain load, s")
    figures.at_most("worst load / plain load", worst, 1.5)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
