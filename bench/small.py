"""small.py: what each of 100,000 tensors of 16 KiB costs a Python job, with the store on tmpfs."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import torch

import ckptd
from harness import Figures, serve

TENSORS = 100_000
ROUNDS = 5


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    memory = torch.empty(TENSORS, 64, 128, dtype=torch.bfloat16, device=device)
    state = {
        f"model.layers.{at // 1000}.experts.{at % 1000}.weight": tensor
        for at, tensor in enumerate(memory)
    }
    figures = Figures()
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        serve(Path(folder, "store")) as server,
        ckptd.open(server.url, keep_last=1) as run,
    ):
        for step in range(1, ROUNDS + 2):
            memory.normal_(std=0.02).sum().item()
            began = time.perf_counter()
            save = run.async_save(state, step)
            called = time.perf_counter()
            save.wait()
            durable = time.perf_counter()
            run.restore(state)
            for name, seconds in (
                ("the call", called - began),
                ("until durable", durable - began),
                ("a restore", time.perf_counter() - durable),
            ):
                which = ", the first time" if step == 1 else ""
                figures.samples[name + which].append(1e6 * seconds / TENSORS)
    print(f"\nMicroseconds for each of {TENSORS} tensors on the {device}, from Python:")
    figures.show()
    figures.at_most("the call", figures.median("the call"), 4)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
