"""What the Python benchmarks share: a server, figures with their spread, and verdicts."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Server:
    url: str
    pid: int

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[Server]:
    folder.mkdir()
    command = ["ckptd", "--data-dir", str(folder), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout is not None
        try:
            yield Server(
                f"ckpt://{server.stdout.readline().split()[-1].decode()}/bench", server.pid
            )
        finally:
            server.kill()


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
