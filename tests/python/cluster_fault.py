"""cluster_fault.py FOLDER WORK FAULT SEED: one fault in a cluster that is at work.

The seed chooses the node, and when the fault begins and ends. Afterwards every checkpoint that was
acknowledged must be whole, in two copies. Meanwhile none may be said not to exist.
"""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ckptd
from ckptd._run.client import RunClient
from namespaces import Cluster, ckpt, wait_for

WORKS = ("save", "restore", "repair", "removal")
# What is done to whom, and what undoes it.
FAULTS = {
    "kill-node": ("kill", "start"),
    "cut-node": ("cut", "reconnect"),
    "cut-node-from-etcd": ("cut_from_etcd", "reconnect_to_etcd"),
    "kill-etcd": ("kill", "start"),
    "cut-etcd": ("cut", "reconnect"),
}
TIMEOUT = 12


def state(step):
    """It fills several slots, and the next step can inherit half."""
    words = [np.random.default_rng(seed).integers(0, 2**63, 1_200_000) for seed in (0, step)]
    return {"frozen": words[0], "trained": words[1], "step": step}


class Trial:
    def __init__(self, folder, fault, seed):
        self.cluster = Cluster(
            folder, "--node-timeout=2s", "--repair-delay=1s", "--repair-rate=16MiB"
        )
        self.fault, self.random = fault, random.Random(f"{fault} {seed}")
        nodes = self.cluster.nodes
        self.node, self.other = nodes[seed % 3], nodes[(seed + 1) % 3]
        self.over = threading.Event()
        self.promised = set()  # Of run and step.
        self.removed = set()
        self.failures = []
        self.successes = 0
        with self.open("kept") as run:
            for step in (1, 2):
                run.save(state(step), step)
                self.promised.add(("kept", step))

    def open(self, name, **options):
        # The node that is to fail is the one that is asked first.
        return ckptd.open(f"ckpt://{self.node.address}/{name}", timeout=TIMEOUT, **options)

    def check(self, run, step):
        loaded = run.load(step)
        assert all(np.array_equal(loaded[name], value) for name, value in state(step).items())

    def steps(self):
        step = 0
        while not self.over.wait(0.01):
            yield (step := step + 1)

    def try_save(self, name, run, step):
        try:
            run.save(state(step), step)
            self.promised.add((name, step))
            self.successes += 1
        except ckptd.Error as error:
            self.failures.append(f"{error.code}: {error}")
            if error.code not in ("unavailable", "outcome_unknown", "aborted"):
                raise

    def save(self, started):
        url, options = f"{self.cluster.url}/work", {"timeout": TIMEOUT}
        attempt = self.random.randbytes(16)
        ranks = [ckptd.Run(RunClient(url, options, rank, 2, attempt)) for rank in range(2)]
        started.set()
        with ThreadPoolExecutor(2) as pool:
            for step in self.steps():
                for save in [pool.submit(self.try_save, "work", run, step) for run in ranks]:
                    save.result()
                if step > 12:  # Or the checks would take long.
                    self.over.wait(0.5)

    def restore(self, started):
        with self.open("kept") as run:
            started.set()
            for step in self.steps():
                self.check(run, 1 + step % 2)
                self.successes += 1

    def repair(self, started):
        had = self.other.files("packs/*")
        self.other.wipe()
        wait_for("the repair to begin", lambda: not had or self.other.files("packs/*"))
        started.set()

    def removal(self, started):
        with self.open("work", keep_last=3) as run:
            started.set()
            for step in self.steps():
                self.promised -= {("work", older) for older in range(step - 2)}
                self.try_save("work", run, step)
                if step % 2 == 0:
                    self.promised.discard(("work", step - 1))
                    url = f"{self.cluster.url}/work@{step - 1}"
                    if "error" not in ckpt("rm", url, f"--timeout={TIMEOUT}"):
                        self.removed.add(step - 1)

    def probe(self):
        """Asks the node itself, even while nobody else can reach it."""
        url = f"ckpt://{self.node.address}/kept"
        while not self.over.wait(0.2):
            answer = ckpt("ls", url, "--timeout=300ms", inside=self.node.inside)
            if "error" in answer:
                assert answer["error"]["code"] == "unavailable", answer
            else:
                assert [one["step"] for one in answer["checkpoints"]] == [1, 2]

    def run(self, work):
        victim = self.node if "node" in self.fault else self.cluster.etcd
        begin, end = (getattr(victim, name) for name in FAULTS[self.fault])
        started = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            tasks = [pool.submit(getattr(self, work), started), pool.submit(self.probe)]
            try:
                wait_for("the work to begin", lambda: started.is_set() or tasks[0].done())
                time.sleep(self.random.uniform(0, 0.5))
                begin()
                time.sleep(length := self.random.choice([0.3, 2, 3.5, 3.5]))
                if length > 1 and victim is self.node and work != "repair":
                    goal = self.successes + 3
                    wait_for("work without it", lambda: self.successes >= goal or tasks[0].done())
                end()
                time.sleep(0.3)
            finally:
                self.over.set()
            for task in tasks:
                task.result()

    def is_mended(self):
        report = ckpt("doctor", self.cluster.url, "--only=store")
        up = sum(node["up"] for node in report.get("nodes", []))
        return up == 3 and report["lacking_count"] == 0

    def judge(self, work):
        url = self.cluster.url
        wait_for("two copies of everything", self.is_mended)
        listed = {
            (name, one["step"])
            for name in ("kept", "work")
            for one in ckpt("ls", f"{url}/{name}")["checkpoints"]
        }
        assert self.promised <= listed
        assert not {("work", step) for step in self.removed} & listed
        assert work in ("restore", "repair") or ("work" in dict(self.promised)), self.failures
        for name, step in listed:
            assert "stood in" not in ckpt("verify", f"{url}/{name}@{step}")["fallback"]
            with self.open(name) as run:
                self.check(run, step)
        if work == "repair":
            assert self.other.files("packs/*.pack"), "the wiped node was not refilled"
        if work != "restore":  # The holds of a node that was killed take long to lapse.
            for name in dict(listed):
                ckpt("rm", f"{url}/{name}", "--all")
            nodes = self.cluster.nodes
            wait_for("the files to go", lambda: not any(node.files("*/*") for node in nodes))


if __name__ == "__main__":
    trial = Trial(Path(sys.argv[1]), sys.argv[3], int(sys.argv[4]))
    trial.run(sys.argv[2])
    trial.judge(sys.argv[2])
    print(len(trial.promised), "promised; saves that failed:", trial.failures)
