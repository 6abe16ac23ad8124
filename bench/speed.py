"""Saves and restores of GPU memory, beside the hardware's limits and beside peers.

The state has the shapes of Llama 3 8B, with as many layers as make up its size. Its values are
normally distributed, which compresses as real weights do, and new for each save. Noise, which does
not compress, is measured too, with the default options and with compression off. A save counts
until it is synced, and a read from disk starts cold.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

import ckptd
import limits
import peers
from harness import Figures, Server, ckpt, serve

SERVER_BUDGET_MIB = 256 + 64  # Its lanes, and the rest of it.
NOISE = "ckptd, noise"
NOISE_OFF = "ckptd, noise, compression off"
SMALL_TENSORS = ("--size", "1600000KiB", "--tensor-size", "16KiB")


def make_state(gib: float) -> peers.State:
    width, keys, inner, vocabulary = 4096, 1024, 14336, 128256
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,), "lm_head": (vocabulary, width)}
    layer = {
        **dict.fromkeys(("q_proj", "o_proj"), (width, width)),
        **dict.fromkeys(("k_proj", "v_proj"), (keys, width)),
        **dict.fromkeys(("gate_proj", "up_proj"), (inner, width)),
        "down_proj": (width, inner),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
    }
    empty = partial(torch.empty, dtype=torch.bfloat16, device="cuda")
    state = {name: empty(shape) for name, shape in shapes.items()}
    while size_of(state.values()) < gib * 2**30:
        index = len(state) // len(layer)
        state |= {f"layers.{index}.{name}": empty(shape) for name, shape in layer.items()}
    return state


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def scramble(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.view(torch.int32).random_(-(2**31), 2**31)


def fill_with_weights(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.normal_(std=0.02)


def timed(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.figures = Figures()
        self.state = make_state(options.gib)
        self.size = size_of(self.state.values())
        self.failed: dict[str, str] = {}

    def record(self, name: str, seconds: float) -> None:
        self.figures.samples[name].append(self.size / seconds / 1e9)

    def time_load(self, name: str, load: Callable[[], object]) -> None:
        """Checks that it brings back what the state has now."""

        def sums() -> torch.Tensor:
            return torch.stack([tensor.view(torch.int64).sum() for tensor in self.state.values()])

        before = sums()
        for tensor in self.state.values():
            tensor.zero_()
        seconds = timed(load)
        if not torch.equal(sums(), before):
            raise RuntimeError(f"{name} gave other bytes")
        self.record(name, seconds)

    def links(self, server: Server) -> None:
        figures, rounds = self.figures, max(5, self.options.rounds)
        for _ in range(rounds):
            self.record("link: pinned copy, put", limits.pinned_copy(self.size, to_host=True))
            self.record("link: pinned copy, get", limits.pinned_copy(self.size, to_host=False))
            self.record("link: 8 loopback streams", limits.loopback(self.size, 8))
        for transport in ("shm", "tcp"):
            flags = "--only", "link", "--memory", "gpu", "--size", str(self.size)
            result = ckpt(
                "bench", server.url, "--transport", transport, *flags, "--repeat", str(rounds)
            )
            for way in ("put", "get"):
                figures.samples[f"link: {transport}, {way}"] = result[f"link_{way}_gb_per_s"][
                    "rounds"
                ]
        figures.show("link")
        for way in ("put", "get"):
            figures.compare(f"link: shm, {way}", f"link: pinned copy, {way}", 0.8)
            figures.compare(f"link: tcp, {way}", "link: 8 loopback streams", 0.6)

    def raw_round(self, store: str, folder: Path) -> None:
        folder.mkdir()
        threads = 16 if store == "disk" else 8
        for way in ("save", "restore"):
            seconds = limits.raw_files(folder, self.size, threads, way == "save", store == "disk")
            self.record(f"{store} {way}: limit", seconds)
        shutil.rmtree(folder)

    def save_and_restore(self, store: str, name: str, run: ckptd.Run) -> float:
        """Returns the seconds of the save."""
        whole = timed(lambda: run.save(self.state, 1))
        self.record(f"{store} save: {name}", whole)
        # There a page's first read is the slowest. The limit's is a first, and the peers' are not.
        if store == "tmpfs":
            self.time_load(f"tmpfs first restore: {name}", lambda: run.restore(self.state))
        self.time_load(f"{store} restore: {name}", lambda: run.restore(self.state))
        return whole

    def noise_round(self, store: str, name: str, run: ckptd.Run) -> None:
        scramble(self.state.values())
        self.save_and_restore(store, name, run)
        ckpt("rm", run.url, "--all")

    def own_round(self, store: str, run: ckptd.Run) -> None:
        tensors = sorted(self.state.values(), key=lambda tensor: tensor.nbytes)
        fill_with_weights(tensors)
        whole = self.save_and_restore(store, "ckptd", run)

        changed: list[torch.Tensor] = []
        while size_of(changed) < self.size / 100:
            changed.append(tensors.pop(0))
        fill_with_weights(changed)
        reports = []
        part = timed(lambda: reports.append(run.save(self.state, 2)))
        self.figures.samples[f"{store} frozen: time"].append(part / whole)
        self.figures.samples[f"{store} frozen: sent"].append(reports[0].bytes_sent / self.size)
        ckpt("rm", run.url, "--all")

    def is_worth_a_round(self, name: str) -> bool:
        if name in self.failed:
            return False
        if not self.options.quick or name not in self.figures.samples:
            return True
        ours = self.figures.median(name.partition(":")[0] + ": ckptd")
        return self.figures.median(name) > ours / 2

    def peer_round(self, store: str, form: peers.Format, folder: Path, repeats: int) -> None:
        def save() -> None:
            form.save(self.state, folder)
            peers.sync_and_forget(folder)

        folder.mkdir()
        fill_with_weights(self.state.values())
        self.record(f"{store} save: {form.name}", timed(save))
        for _ in range(repeats):
            for loader, load in form.loads.items():
                name = f"{store} restore: {loader}"
                if not self.is_worth_a_round(name):
                    continue
                peers.sync_and_forget(folder, forget=True)
                kept = {key: tensor.clone() for key, tensor in self.state.items()}
                try:
                    self.time_load(name, partial(load, self.state, folder))
                except Exception as error:
                    self.failed[name] = f"{type(error).__name__}: {error}"
                    print(f"  {name} could not run: {self.failed[name]}")
                    self.state = kept
        shutil.rmtree(folder)

    def store(self, store: str, folder: Path) -> None:
        figures, rounds = self.figures, self.options.rounds
        with (
            serve(folder / "store") as server,
            ckptd.open(server.url) as run,
            ckptd.open(server.url, compression="off") as plain,
        ):
            for at in range(rounds):
                self.raw_round(store, folder / "raw")
                self.own_round(store, run)
                for name, one in ((NOISE, run), (NOISE_OFF, plain))[:: (-1) ** at]:
                    self.noise_round(store, name, one)
            figures.samples[f"{store} server: MiB"].append(server.peak_mib())
            flags = "--only", "store", "--memory", "gpu", "--repeat", str(rounds + 3)
            small = ckpt("bench", server.url, *flags, *SMALL_TENSORS)
        for way in ("save", "restore"):
            first, *later = small[f"{way}_gb_per_s"]["rounds"]
            figures.samples[f"{store} small: {way}"] = later
            figures.samples[f"{store} small: a handle's first {way}"] = [first]
        for form in () if self.options.no_peers else peers.FORMATS:
            for at in range(rounds):
                if at == 0 or self.is_worth_a_round(f"{store} save: {form.name}"):
                    self.peer_round(store, form, folder / "peer", rounds if at == 0 else 0)
        figures.show(store)
        self.judge(store)

    def judge(self, store: str) -> None:
        figures = self.figures
        for way in ("save", "restore"):
            ours, limit, noise, off = (
                f"{store} {way}: {name}" for name in ("ckptd", "limit", NOISE, NOISE_OFF)
            )
            first = (
                f"tmpfs first restore: {NOISE}" if (store, way) == ("tmpfs", "restore") else noise
            )
            figures.compare(first, limit, 0.9 if store == "disk" else 0.85)
            if store == "disk":
                figures.compare(ours, limit, 1.25)
            for name in (ours, noise):
                figures.compare(name, off, 0.97)
            names = {name for name in figures.samples if name.startswith(f"{store} {way}:")}
            if others := names - {ours, limit, noise, off}:
                best = max(others, key=figures.median)
                leads = {("tmpfs", "save"): 5, ("disk", "restore"): 1.2}
                figures.compare(ours, best, leads.get((store, way), 1))
                if (store, way) == ("tmpfs", "restore"):
                    figures.compare(noise, best, 1)
            figures.compare(f"{store} small: {way}", first, 0.4)
        for name, target in (
            ("frozen: sent", 0.02),
            ("frozen: time", 0.1),
            ("server: MiB", SERVER_BUDGET_MIB),
        ):
            figures.at_most(f"{store} {name}", figures.median(f"{store} {name}"), target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", help="scratch files for the disk go under it")
    parser.add_argument("--parts", nargs="+", choices=("link", "tmpfs", "disk"))
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--quick", action="store_true", help="run a peer once if it is under half as fast"
    )
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="where to write the samples, for chart.py")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)

    bench = Bench(options)
    gpu = torch.cuda.get_device_name()
    print(f"\nOn the {gpu}: {bench.size / 2**30:.1f} GiB in {len(bench.state)} tensors, in GB/s")
    for part in options.parts or ("link", "tmpfs", "disk"):
        with tempfile.TemporaryDirectory(
            dir="/dev/shm" if part == "tmpfs" else options.dir
        ) as folder:
            if part == "link":
                with serve(Path(folder, "store")) as server:
                    bench.links(server)
            else:
                bench.store(part, Path(folder))
        if options.json:
            options.json.write_text(json.dumps({"gpu": gpu, "samples": bench.figures.samples}))
    return 0 if bench.figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
