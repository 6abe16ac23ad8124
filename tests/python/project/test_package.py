"""The wheel, and an install from git, each in an environment of its own with only NumPy."""

import shutil
import subprocess
import sys

import pytest

from support import CHECKOUT, Server

JOB = """
import ctypes, importlib.util, subprocess, sys

# Another gRPC and protobuf, first in line for every symbol. Using one would end the process.
ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
import ckptd, numpy as np

assert importlib.util.find_spec("torch") is None
assert ckptd.__file__.startswith(sys.prefix)
with ckptd.open(sys.argv[1]) as run:
    run.save({"w": np.arange(100_000), "epoch": 3}, step=1)
    state = run.load()
assert state["w"].sum() == 4_999_950_000 and state["epoch"] == 3
subprocess.run([f"{sys.prefix}/bin/ckpt", "verify", sys.argv[1]], check=True)

libraries = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
for name in ("grpc", "protobuf", "absl"):
    assert all(path.startswith(sys.prefix) for path in libraries if name in path), libraries
"""


def run(*command, **options):
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, timeout=1200, **options
    ).stdout


@pytest.fixture(scope="module")
def impostor(tmp_path_factory):
    """A library with every function of the gRPC and protobuf that libckpt was built with."""
    needed = run("ldd", CHECKOUT / "dist/lib/libckpt.so").split()
    paths = [
        word for word in needed if word.startswith("/") and ("grpc" in word or "protobuf" in word)
    ]
    rows = [line.split() for line in run("nm", "--dynamic", "--defined-only", *paths).splitlines()]
    names = {row[2] for row in rows if row[1:2] == ["T"]}
    assert "grpc_init" in names
    source = "".join(f".globl {name}\n.type {name}, @function\n{name}:\n" for name in names)
    library = tmp_path_factory.mktemp("impostor") / "libimpostor.so"
    run(
        "gcc",
        "-shared",
        "-Wl,-z,noexecstack",
        "-x",
        "assembler",
        "-",
        "-o",
        library,
        input=source + "ud2\n",
    )
    return library


def from_git(folder):
    ignored = shutil.ignore_patterns(".git", ".cache", "bazel-*", "dist", "__pycache__")
    shutil.copytree(CHECKOUT, folder, ignore=ignored)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        run("git", *author, *command, cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_by_itself(source, impostor, tmp_path):
    (wheel,) = (CHECKOUT / "dist").glob("ckptd-*-py3-none-manylinux_*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    what = wheel if source == "wheel" else from_git(tmp_path / "repository")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", what)
    with Server(tmp_path / "store", command=[tmp_path / "env/bin/ckptd"]) as server:
        assert "is whole" in run(python, "-c", JOB, f"{server.url}/run", impostor)
