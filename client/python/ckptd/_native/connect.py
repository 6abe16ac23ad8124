"""Opening a ckpt_run. The library retries everything after that by itself."""

import ctypes
import time

from .._errors import Unavailable
from . import abi
from .arguments import c_url
from .handles import Handle
from .interrupts import call_abandonable
from .library import check, lib

_reached: set[str] = set()


def open_run(url: str, options: abi.RunOptions, patient: bool = False) -> Handle:
    """If `patient`, it waits for a run's server that has answered before."""
    run, address = Handle(lib.ckpt_run_free), c_url(url)
    deadline = time.monotonic() + (options.timeout_ms / 1000 if patient and url in _reached else 0)
    while True:
        try:
            call_abandonable(
                lambda: check(lib.ckpt_run_open(address, ctypes.byref(options), run.out))
            )
        except Unavailable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.2)
        else:
            _reached.add(url)
            return run
