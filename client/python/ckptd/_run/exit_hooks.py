"""Waiting for saves when the process ends, and status 1 if one failed and nobody saw that.

A Python process ends normally in one of three ways, and each needs its own hook.

1. The interpreter shuts down. It joins its threads, and then runs `atexit`.
2. A forked worker of `multiprocessing` runs that module's finalizers, joins its threads, and calls
   `os._exit`, which skips the exit handlers of both Python and C.
3. A daemonic worker gets SIGTERM from its parent, as at the end of `with Pool()`.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import logging
import os
import signal
import sys
import threading
from typing import NoReturn, Protocol

from .._log import log


class Pending(Protocol):
    step: int

    def unseen_failure(self, threads_ended: bool) -> str | None:
        """Waits for the end. After `threads_ended`, no other thread can still help it along."""


# What is in flight, or has failed unseen. This also keeps the memory that a save reads alive.
_pending: dict[Pending, None] = {}
os.register_at_fork(after_in_child=_pending.clear)


def pending() -> list[Pending]:
    return list(_pending)


def add(work: Pending) -> None:
    _pending[work] = None
    prepare()


def discard(work: Pending) -> None:
    _pending.pop(work, None)
    # A handler in Python would keep a worker that hangs in native code from being terminated.
    if not _pending and _on_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def prepare() -> None:
    """Sets the hooks that a worker of `multiprocessing` needs."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not multiprocessing or not multiprocessing.parent_process():
        return
    if multiprocessing.get_start_method(allow_none=True) in ("fork", "forkserver"):
        _hook_forked_worker(os.getpid())
    if may_be_cut_short() and _on_main_thread():
        signal.signal(signal.SIGTERM, _on_sigterm)


def may_be_cut_short() -> bool:
    """Whether this is a daemonic worker that SIGTERM would end at once, so that a save must not be
    left to the background. Only the main thread's `prepare` can change that."""
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        multiprocessing is not None
        and multiprocessing.current_process().daemon
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _wait_for_all(threads_ended: bool) -> bool:
    """Logs the failures that nobody saw, and returns whether there were any."""
    failed = False
    while works := pending():
        for work in works:
            try:
                failure = work.unseen_failure(threads_ended)
            except KeyboardInterrupt:
                log(logging.ERROR, f"interrupted while saving step {work.step}")
                _exit_now(128 + signal.SIGINT)
            if failure:
                log(logging.ERROR, failure)
                failed = True
            _pending.pop(work, None)
    return failed


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()


def _exit_now(status: int) -> NoReturn:
    _flush()
    os._exit(status)


@atexit.register
def _at_interpreter_exit() -> None:
    """An `atexit` function cannot set the status, and `os._exit` would skip the program's other
    functions and its open files. So C is asked to, once the interpreter has finished."""
    if _wait_for_all(threads_ended=True):
        libc = ctypes.CDLL(None)
        at_c_exit = libc["__cxa_atexit"]  # These run in reverse.
        at_c_exit(libc["_exit"], ctypes.c_void_p(1), None)
        at_c_exit(libc.fflush, None, None)


@functools.cache
def _hook_forked_worker(_process: int) -> None:
    from multiprocessing import util

    if util.is_exiting():  # A thread has outlived the worker's function.
        _at_worker_exit()
    else:
        util.Finalize(None, _at_worker_exit, exitpriority=-sys.maxsize)


def _at_worker_exit() -> None:
    """Python's versions differ on whether the threads are joined before the finalizers or after."""
    if _on_main_thread() and not threading.main_thread().is_alive():
        _end_worker()
    else:
        threading.Thread(target=_end_worker, name="ckptd exit", daemon=False).start()


def _end_worker() -> None:
    own = threading.current_thread()
    while others := [
        one for one in threading.enumerate() if one is not own and one.is_alive() and not one.daemon
    ]:
        others[0].join()
    if _wait_for_all(threads_ended=True):
        _exit_now(1)


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second signal does not wait.
    try:
        _wait_for_all(threads_ended=False)
        _flush()
    finally:
        signal.raise_signal(signal.SIGTERM)
