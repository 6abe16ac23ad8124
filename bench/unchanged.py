"""Unchanged programs under `ckpt run`: what that costs them, and suspending a transformers server.

The model has the shapes of Llama 3 8B and random weights. Its files and the store are on tmpfs. A
cold start is from the start of Python to the first token.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from harness import Figures, ckpt, memory_mib, serve

RUN = ["ckpt", "run", "--"]


class Replica:
    def __init__(self, pid: int, address: str) -> None:
        self.pid, self._address = pid, address

    def tokens(self, count: int) -> bytes:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self._address}/?prompt=7&tokens={count}", timeout=120) as reply:
            return bytes(reply.read())

    def cycle(self, figures: Figures, name: str, *url: str) -> None:
        """With no URL, it is the driver's checkpoint alone."""
        answer = self.tokens(8)
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # Resets the peak.
        before, began = memory_mib(self.pid, "VmRSS"), time.perf_counter()
        report = ckpt("suspend", str(self.pid), *url)
        figures.samples[f"{name}: suspend, s"].append(time.perf_counter() - began)
        began = time.perf_counter()
        resumed = ckpt("resume", str(self.pid), *url)
        figures.samples[f"{name}: resume, s"].append(time.perf_counter() - began)
        self.tokens(1)
        figures.samples[f"{name}: resume to first token, s"].append(time.perf_counter() - began)
        growth = memory_mib(self.pid, "VmHWM") - before
        figures.samples[f"{name}: host memory added, GiB"].append(growth / 1024)
        if url:
            figures.samples[f"{name}: sent, GiB"].append(report["bytes_sent"] / 2**30)
            figures.samples[f"{name}: of the suspend, the driver, s"].append(
                report["driver_seconds"]
            )
            figures.samples[f"{name}: of the resume, the driver, s"].append(
                resumed["driver_seconds"]
            )
        if self.tokens(8) != answer:
            raise RuntimeError(f"{name}: the output has changed")


@contextlib.contextmanager
def start_replica(prefix: list[str], model: Path, figures: Figures) -> Iterator[Replica]:
    command = [*prefix, sys.executable, str(Path(__file__).with_name("serve.py")), str(model)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            replica = Replica(process.pid, process.stdout.readline().strip())
            replica.tokens(1)
            name = f"{'ckpt run' if prefix else 'plain'}: cold start to first token, s"
            figures.samples[name].append(time.perf_counter() - began)
            yield replica
        finally:
            process.kill()


def suspends(figures: Figures, layers: int, rounds: int) -> None:
    # Not at the top, or each process that `costs` starts would import transformers.
    from first_token import in_a_new_process, make_model

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = Path(folder, "model")
        print(f"\n{in_a_new_process(make_model, model, layers)}")
        with start_replica([], model, figures) as replica:
            for _ in range(rounds):
                replica.cycle(figures, "driver alone")
        with start_replica(RUN, model, figures) as replica, serve(Path(folder, "store")) as server:
            for count in range(rounds):
                url = f"{server.url}/{count}"
                for name in ("tmpfs", "repeated", "repeated"):
                    replica.cycle(figures, name, url)
                ckpt("rm", url, "--all")
            ckpt("suspend", str(replica.pid), server.url)
            with start_replica(RUN, model, figures) as second:
                second.cycle(figures, "second replica", server.url)
    figures.show()
    for way, most in (("suspend", 1 / 3), ("resume", 1 / 2)):
        ours, drivers = (figures.median(f"{name}: {way}, s") for name in ("tmpfs", "driver alone"))
        figures.at_most(f"{way} on tmpfs / the driver's", ours / drivers, round(most, 3))
    figures.at_most("repeated: suspend, s", figures.median("repeated: suspend, s"), 1)
    added = figures.samples["tmpfs: host memory added, GiB"]
    figures.at_most("host memory added, GiB", max(added), 1.25)


def time_each(work: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def print_times() -> None:
    """Takes one turn for each line of its input."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    given = torch.randn(16, 512, 1024, device="cuda", dtype=torch.bfloat16)
    tiny = torch.zeros(1, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        model(given).square().mean().backward()
        optimizer.step()

    for _ in sys.stdin:
        times = {"step": time_each(step, 4), "tiny kernel": time_each(lambda: tiny.add_(1), 5000)}
        print(json.dumps(times), flush=True)


def take_turn(process: subprocess.Popen[str]) -> dict[str, float]:
    assert process.stdin is not None
    assert process.stdout is not None
    print(file=process.stdin, flush=True)
    return dict(json.loads(process.stdout.readline()))


def costs(figures: Figures, rounds: int) -> None:
    """The host's speed drifts by more than the target, so the processes take many short turns."""
    print("\nWhat `ckpt run` costs, by the best turn of each process:")
    kinds = [("plain", []), ("ckpt run", RUN)] * 2 * rounds
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [*prefix, sys.executable, __file__, "--print-times"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for _, prefix in kinds
        ]
        turns = [[take_turn(process) for process in processes] for _ in range(25)]
    for (name, _), own in zip(kinds, zip(*turns, strict=True), strict=True):
        for what in own[0]:
            figures.samples[f"cost, {name}: {what}, us"].append(min(t[what] for t in own) * 1e6)
    figures.show("cost")
    for what, most in (("step", 0.01), ("tiny kernel", 0.03)):
        ours, plain = (
            figures.median(f"cost, {name}: {what}, us") for name in ("ckpt run", "plain")
        )
        figures.at_most(f"slowdown of a {what}", ours / plain - 1, most)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=35, help="the default makes 16 GiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["suspends", "costs"])
    parser.add_argument("--print-times", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.print_times:
        print_times()
        return 0
    figures = Figures()
    if options.only != "costs":
        suspends(figures, options.layers, options.rounds)
    if options.only != "suspends":
        costs(figures, options.rounds)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
