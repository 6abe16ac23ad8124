import gc
import itertools
import os

import pytest

# Idle threads of OpenMP and OpenBLAS spin, here and in every process that a test starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# These wait for leases and timeouts. If they start first, other files run meanwhile.
MOSTLY_WAITING = ("test_faults.py", "test_cluster.py", "test_ranks.py")

_runs = itertools.count()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would take a quarter of the time of importing PyTorch."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its objects as leaked.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in MOSTLY_WAITING)


def start_server(folder):
    from support import Server  # Not at the top, or xdist's controller would import PyTorch too.

    return Server(folder)


@pytest.fixture(scope="session", autouse=True)
def state_of_its_own(tmp_path_factory):
    """Every ckptd remembers its data directories there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """For a test that stops it."""
    with start_server(tmp_path / "store") as server:
        yield server


@pytest.fixture
def url(shared_server):
    return f"{shared_server.url}/run{next(_runs)}"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
