"""Nodes and etcd that are killed and cut off, in network namespaces."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cluster_fault
from support import ISOLATED

FIRST_SEED = int(os.environ.get("CKPT_FAULT_SEED", "0"))
# Three rounds give each fault to each node.
ROUNDS = range(int(os.environ.get("CKPT_FAULT_ROUNDS", "1")))
TRIALS = [
    (work, fault, FIRST_SEED + index + lap)
    for lap in ROUNDS
    for index, (work, fault) in enumerate(
        itertools.product(cluster_fault.WORKS, cluster_fault.FAULTS)
    )
]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The trials mostly wait, so several run at once."""

    def run(folder, trial):
        command = [*ISOLATED, sys.executable, cluster_fault.__file__, folder, *map(str, trial)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
        logs = [f"{log.parent.name}:\n{log.read_text()[-3000:]}" for log in folder.glob("n*/log")]
        return ended.returncode, "\n".join([ended.stdout, ended.stderr, *logs])

    chosen = [
        item.callspec.params["trial"]
        for item in request.session.items
        if "outcomes" in item.fixturenames
    ]
    with ThreadPoolExecutor(5) as pool:
        yield {one: pool.submit(run, tmp_path_factory.mktemp("cluster"), one) for one in chosen}


def marks_of(index):
    """A short run has each fault once, and each work."""
    work, fault = divmod(index, len(cluster_fault.FAULTS))
    return [] if work == fault % len(cluster_fault.WORKS) else [pytest.mark.full]


@pytest.mark.parametrize(
    "trial",
    [pytest.param(one, marks=marks_of(at)) for at, one in enumerate(TRIALS)],
    ids=lambda trial: "-".join(map(str, trial)),
)
def test_a_fault_loses_no_checkpoint_and_hides_none(outcomes, trial):
    status, output = outcomes[trial].result()
    print(output)
    assert status == 0
