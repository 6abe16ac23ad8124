import itertools

import pytest

from support import Server

_runs = itertools.count()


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
