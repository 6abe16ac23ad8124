"""A folder against a running server, and how soon a follower sees a commit.

Usage: python folder.py DIR
"""

from __future__ import annotations

import queue
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import ckptd
from harness import Figures, serve

ROUNDS = 7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def first_saves(server: str, scratch: Path, figures: Figures) -> None:
    print("From ckptd.open to a first durable save of 1 MiB, in seconds:")
    state = {"w": torch.ones(1 << 18, device=DEVICE)}
    for at in range(ROUNDS):
        for name, url in (("server", f"{server}{at}"), ("new folder", f"{scratch}/first{at}")):
            began = time.perf_counter()
            with ckptd.open(url) as run:
                run.save(state, 1)
                figures.samples[f"first save, {name}"].append(time.perf_counter() - began)
    figures.show("first save")
    more = figures.median("first save, new folder") - figures.median("first save, server")
    figures.at_most("seconds more for a folder", more, 0.5)


def speeds(server: str, scratch: Path, figures: Figures) -> None:
    count = 128 if DEVICE == "cuda" else 16
    print(f"Saves and restores of {32 * count} MiB, in GB/s:")
    state = [torch.rand(8 << 20, device=DEVICE) for _ in range(count)]
    urls = {"server": server, "folder": f"{scratch}/large"}
    runs = {name: ckptd.open(url, keep_last=1, incremental=False) for name, url in urls.items()}
    for step in range(ROUNDS):
        for name, run in sorted(runs.items(), reverse=step % 2 == 0):
            for verb, report in (("save", run.save(state, step)), ("restore", run.restore(state))):
                figures.samples[f"{verb}, {name}"].append(report.bytes / report.seconds / 1e9)
            time.sleep(0.5)  # For retention to delete the last one.
    for verb in ("save", "restore"):
        figures.show(verb)
        figures.compare(f"{verb}, folder", f"{verb}, server", 0.9)


def following(url: str, figures: Figures) -> None:
    print("From a save's return to its step in a follower, in ms:")
    seen: queue.Queue[float] = queue.Queue()

    def follow() -> None:
        for _ in ckptd.open(url).follow(timeout=2):
            seen.put(time.perf_counter())

    follower = threading.Thread(target=follow)
    follower.start()
    with ckptd.open(url, keep_last=2) as run:
        for step in range(50):
            time.sleep(0.05 + step / 1000)
            run.save({"step": step}, step)
            saved = time.perf_counter()
            figures.samples["follow"].append(1000 * (seen.get() - saved))
    follower.join()
    figures.show("follow")
    figures.at_most("the slowest", max(figures.samples["follow"]), 100)


def main(scratch: str) -> int:
    print(f"\nFrom {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'host memory'}:")
    figures = Figures()
    with tempfile.TemporaryDirectory(dir=scratch) as name, serve(Path(name, "store")) as server:
        folder = Path(name).absolute()
        first_saves(server.url, folder, figures)
        speeds(server.url, folder, figures)
        following(f"{server.url}-followed", figures)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
