"""What saving costs a training loop on a GPU, beside torch.distributed.checkpoint.

    training.py DIR [stall|kept_up|throughput]      scratch files go under DIR

Every step ends by reading its loss, so time that a save takes from the CPU is not hidden.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd.dcp
import ckptd.torch
from harness import Figures, serve

ROUNDS = 5
Start = Callable[[int], Any]  # Starts saving a step. Its result has done().

_steps = itertools.count(1)


class Job:
    """GPT-2 with float32 weights, bfloat16 autocast and fused AdamW."""

    def __init__(self, layers: int, width: int, batch: int, accumulate: int = 1) -> None:
        config = GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, use_cache=False)
        with torch.device("cuda"):
            self.model = GPT2LMHeadModel(config).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.accumulate = accumulate
        self.shape = (batch, config.n_positions)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        for _ in range(5):
            self.step()

    def step(self) -> None:
        for _ in range(self.accumulate):
            tokens = torch.randint(0, self.model.config.vocab_size, self.shape, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.model(tokens, labels=tokens).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def checkpointer(self, url: str, **options: Any) -> ckptd.torch.Checkpointer:
        return ckptd.torch.Checkpointer(
            url, model=self.model, optimizer=self.optimizer, keep_last=1, **options
        )

    def seconds_a_step(self, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            self.step()
        return (time.perf_counter() - began) / count


@contextlib.contextmanager
def full_gpu() -> Iterator[None]:
    """As if the job needed all but 1 GiB. PyTorch's allocator would remember that as its peak."""
    cuda, taken = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    size = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - 2**30)
    if cuda.cuMemAlloc_v2(ctypes.byref(taken), size):
        raise RuntimeError("the GPU cannot be filled")
    try:
        yield
    finally:
        cuda.cuMemFree_v2(taken)


def added_by_one_save(job: Job, start: Start) -> tuple[float, float]:
    """The time of the call and of all steps until the save is durable, less their usual time.

    Then the time of the call alone.
    """
    before = job.seconds_a_step(3)
    began, count = time.perf_counter(), 0
    save = start(next(_steps))
    call = time.perf_counter() - began
    while count == 0 or not save.done():
        job.step()
        count += 1
    taken = time.perf_counter() - began
    (getattr(save, "wait", None) or save.result)()
    return taken - count * (before + job.seconds_a_step(3)) / 2, call


def stall(url: str, folder: Path, figures: Figures) -> None:
    job = Job(layers=24, width=1024, batch=8)
    print(f"Time added to training by one save of {12 * job.parameters / 2**30:.2f} GiB, in ms:")
    print(f"  (a step takes {1000 * job.seconds_a_step(5):.0f})")

    def measure(name: str, start: Start, rounds: int = ROUNDS) -> float:
        first, *rest = (added_by_one_save(job, start) for _ in range(rounds + 1))
        added, calls = ([1000 * seconds for seconds in part] for part in zip(*rest, strict=True))
        median: float = statistics.median(added)
        print(f"  {name:42} {median:6.1f} ({min(added):.1f} to {max(added):.1f};", end=" ")
        print(f"the call {statistics.median(calls):.1f}; the first save {1000 * first[0]:.0f})")
        return median

    def to_files(cached: bool) -> Start:
        writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=cached)
        return lambda _: dcp.async_save(job.state(), storage_writer=writer)

    with job.checkpointer(url) as saver:
        ours = measure("Checkpointer", saver.save)
    with ckptd.open(f"{url}-open", keep_last=1) as run:
        measure("async_save", lambda step: run.async_save(job.state(), step), 3)
    with job.checkpointer(f"{url}-off", compression="off") as saver:
        measure("Checkpointer, compression off", saver.save)

    def through_dcp(step: int) -> Any:
        writer = ckptd.dcp.Writer(f"{url}-dcp", step, keep_last=1)
        return dcp.async_save(job.state(), storage_writer=writer)

    measure("dcp.async_save with ckptd.dcp.Writer", through_dcp, 3)
    best = min(
        measure("dcp.async_save to files, cached staging", to_files(cached=True), 3),
        measure("dcp.async_save to files", to_files(cached=False), 2),
    )
    shutil.rmtree(folder / "dcp")
    with full_gpu():
        with job.checkpointer(f"{url}-full") as saver:
            full = measure("Checkpointer, GPU full", saver.save)
        with job.checkpointer(f"{url}-in-place", host_budget=0) as saver:
            measure("Checkpointer, GPU full, host_budget=0", saver.save, 2)
    figures.at_most("Checkpointer / the better DCP", ours / best, 0.07)
    figures.at_most("with the GPU full / the better DCP", full / best, 0.25)


def kept_up(_url: str, _folder: Path, figures: Figures) -> None:
    """A store on tmpfs, and steps that accumulate four gradients."""
    job = Job(layers=24, width=1024, batch=8, accumulate=4)
    copied = []
    print("With the GPU full, and a store that is done within a step:")
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        serve(Path(folder, "store")) as server,
        full_gpu(),
        job.checkpointer(server.url) as saver,
    ):
        for _ in range(ROUNDS):
            save = saver.save(next(_steps))
            job.step()
            report = save.wait()
            copied.append(report.bytes_copied_to_host / report.bytes)
            print(f"  durable after {report.seconds:.2f} s, with {copied[-1]:.1%} copied")
    figures.at_most("the share of a save that is copied to the host", max(copied), 0.001)


def throughput(url: str, _folder: Path, figures: Figures) -> None:
    job = Job(layers=32, width=1536, batch=8)
    alone, saving = [], []
    with job.checkpointer(url) as saver:
        saver.save(next(_steps)).wait()
        for _ in range(4):
            alone.append(job.seconds_a_step(15))
            began, count = time.perf_counter(), 0
            save = saver.save(next(_steps))  # From the call to the step that could start the next.
            while not save.done():
                job.step()
                count += 1
            saving.append((time.perf_counter() - began) / count)
        report = save.wait()
    print(
        f"{job.parameters / 1e9:.2f}B parameters, saves of {report.bytes / 1e9:.1f} GB,",
        end=" ",
    )
    print(f"{report.seconds:.1f} s each; ms a step:")
    for name, times in (("no saves", alone), ("saving all the time", saving)):
        print(f"  {name:42}", *(f"{1000 * seconds:.1f}" for seconds in times))
    figures.at_most("slowdown", statistics.mean(saving) / statistics.mean(alone) - 1, 0.02)


def main(scratch: str, *names: str) -> int:
    warnings.simplefilter("ignore", UserWarning)
    print(f"\nOn the {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}")
    figures = Figures()
    for benchmark in (stall, kept_up, throughput):
        if not names or benchmark.__name__ in names:
            with (
                tempfile.TemporaryDirectory(dir=scratch) as folder,
                serve(Path(folder, "store")) as server,
            ):
                benchmark(server.url, Path(folder), figures)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
