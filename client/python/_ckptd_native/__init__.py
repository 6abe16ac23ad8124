"""The library and programs that the wheel carries. It is apart so that they start quickly."""

import ctypes
import functools
import os
import signal
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent
# Each may need those before it.
_RDMA = ("libnl-3.so.200", "libnl-route-3.so.200", "libibverbs.so.1")


@functools.cache
def _load_rdma() -> bool:
    """Loads the machine's rdma-core, which alone knows its NICs, or else the spare copies.

    Returns whether a spare was needed.
    """
    spares = False
    for name in _RDMA:
        try:
            ctypes.CDLL(name)
        except OSError:
            ctypes.CDLL(str(_ROOT / "spare" / name))
            spares = True
    return spares


def load_library() -> ctypes.CDLL:
    path = _ROOT / "lib" / "libckpt.so.1"
    if not path.exists():
        raise ImportError(f"{path} is missing; install the wheel that `./dev package` builds")
    _load_rdma()
    try:  # A suspend may have loaded another copy, and a second would end the process.
        loaded = ctypes.CDLL(path.name, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(path))
    return loaded


def _become(program: str) -> None:
    environment = dict(os.environ)
    if _load_rdma():
        folders = (environment.get("LD_LIBRARY_PATH"), str(_ROOT / "spare"))
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(_ROOT / "bin" / program, [program, *sys.argv[1:]], environment)


def ckpt() -> None:
    _become("ckpt")


def ckptd() -> None:
    _become("ckptd")
