import itertools

import pytest

from support import Server

_runs = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def state_of_its_own(tmp_path_factory):
    """Every ckptd remembers its data directories there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """For a test that stops it."""
    with Server(tmp_path / "store") as server:
        yield server


@pytest.fixture
def url(shared_server):
    return f"{shared_server.url}/run{next(_runs)}"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
