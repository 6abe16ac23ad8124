"""slices.py DIR: readers that each restore their own part of every matrix.

The readers are threads with a handle each, since processes would take turns on the one GPU.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import ckptd
from ckptd._leaves.memory import Pieces
from harness import Figures, serve
from speed import fill_with_weights, make_state, size_of, timed

READERS = 8
ROUNDS = 3


def part_of(state: dict[str, torch.Tensor], axis: int, reader: int) -> dict[str, Pieces]:
    parts = {}
    for name, whole in state.items():
        part = torch.zeros_like(whole.chunk(READERS, axis)[reader]).contiguous()
        offset = tuple(reader * size if at == axis else 0 for at, size in enumerate(part.shape))
        parts[name] = Pieces(tuple(whole.shape), part, [(part, offset)])
    return parts


def measure(store: str, url: str, state: dict[str, torch.Tensor], figures: Figures) -> None:
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(ckptd.open(url)) for _ in range(READERS)]
        pool = stack.enter_context(ThreadPoolExecutor(READERS))

        def restore(states: list[dict[str, Pieces]]) -> None:
            list(pool.map(ckptd.Run.restore, runs, states))

        parts = {
            name: [part_of(state, axis, reader) for reader in range(READERS)]
            for axis, name in enumerate(("rows", "columns"))
        }
        # The first round pins the handles' buffers.
        for step in range(ROUNDS + 1):
            fill_with_weights(state.values())
            runs[0].save(state, step)
            if store == "tmpfs":
                runs[0].restore(state)  # There a page's first read is the slowest.
            seconds = {"one whole restore": timed(lambda: runs[0].restore(state))}
            for axis, (name, states) in enumerate(parts.items()):
                seconds[f"{READERS} readers of {name}"] = timed(partial(restore, states))
                for key, whole in state.items():
                    if not torch.equal(torch.cat([one[key].sample for one in states], axis), whole):
                        raise RuntimeError(f"the {name} of {key} are wrong")
            runs[0].remove(step)
            for name, value in seconds.items() if step > 0 else ():
                figures.samples[f"{store}: {name}"].append(value)
    figures.show(store)
    together, alone = (
        figures.median(f"{store}: {name}")
        for name in (f"{READERS} readers of columns", "one whole restore")
    )
    figures.at_most(f"{store}: columns / whole", together / alone, 2)


def main(scratch: str) -> int:
    state = {name: tensor for name, tensor in make_state(8).items() if tensor.ndim == 2}
    size = size_of(state.values()) / 2**30
    print(f"\nOn the {torch.cuda.get_device_name()}: seconds for {size:.1f} GiB of bf16")
    figures = Figures()
    for store, parent in (("tmpfs", "/dev/shm"), ("disk", scratch)):
        with (
            tempfile.TemporaryDirectory(dir=parent) as folder,
            serve(Path(folder, "store")) as server,
        ):
            measure(store, server.url, state, figures)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
