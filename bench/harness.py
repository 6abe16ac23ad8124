"""What the Python benchmarks share: a server, figures with their spread, and verdicts."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any


def ckpt(*arguments: str) -> Any:
    return json.loads(subprocess.check_output(["ckpt", *arguments, "--json"]))


def memory_mib(pid: int, kind: str) -> float:
    """Of a line of the process's status, such as VmHWM."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{kind}:")[2].split()[0]) / 1024


class Server:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._address = folder, "127.0.0.1:0"
        self._start()
        self.url = f"ckpt://{self._address}/bench"

    def _start(self) -> None:
        command = ["ckptd", "--data-dir", str(self._folder), "--listen", self._address]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert self._process.stdout is not None
        self._address = self._process.stdout.readline().split()[-1].decode()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def restart(self) -> None:
        self.close()
        self._start()

    def peak_mib(self) -> float:
        return memory_mib(self._process.pid, "VmHWM")


def serve(folder: Path) -> contextlib.closing[Server]:
    return contextlib.closing(Server(folder))


class Figures:
    """Samples by name, and whether every target has been met."""

    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.all_met = True

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def show(self, prefix: str = "") -> None:
        for name, values in self.samples.items():
            if name.startswith(prefix):
                spread = f"{min(values):.3g} to {max(values):.3g}, of {len(values)}"
                print(f"  {name:48} {self.median(name):7.3g} ({spread})")

    def at_least(self, what: str, value: float, target: float) -> None:
        self._verdict(f"{what}: {value:.3g}, target >= {target}", value >= target)

    def at_most(self, what: str, value: float, target: float) -> None:
        self._verdict(f"{what}: {value:.3g}, target <= {target}", value <= target)

    def compare(self, ours: str, baseline: str, target: float) -> None:
        self.at_least(f"{ours} / {baseline}", self.median(ours) / self.median(baseline), target)

    def _verdict(self, text: str, met: bool) -> None:
        print(f"  {text}: {'met' if met else 'MISSED'}")
        self.all_met = self.all_met and met
