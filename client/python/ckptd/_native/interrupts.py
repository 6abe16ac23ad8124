"""Calls into the library that Ctrl-C can interrupt."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from . import abi

T = TypeVar("T")


def result_of(future: Future[T]) -> T:
    # The signal may go to another thread, and then does not end a wait of this one.
    while not wait([future], timeout=0.1).done:
        pass
    try:
        return future.result()
    finally:
        del future  # Or its exception would be in a cycle.


def cancelling_progress() -> tuple[threading.Event, Any]:
    """An event, and a ckpt_progress_fn that cancels its call once that is set."""
    stop = threading.Event()
    return stop, abi.ProgressFn(lambda *_: stop.is_set())


def call_interruptible(call: Callable[[], T], interrupted: Callable[[Future[T]], object]) -> T:
    """Runs a call that may block, while the main thread stays free to handle signals.

    If a handler raises, `interrupted` gets the call, which is still going on.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()
    future: Future[T] = Future()

    def work(future: Future[T]) -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
            del future  # The exception refers to this frame.

    try:
        threading.Thread(target=work, args=(future,), name="ckptd", daemon=True).start()
    except RuntimeError:  # The interpreter is shutting down.
        return call()
    try:
        return result_of(future)
    except BaseException:
        if not future.done():
            interrupted(future)
        raise
    finally:
        del future  # Or its exception, and so the caller's state, would be in a cycle.


def call_abandonable(call: Callable[[], T]) -> T:
    """For a call that touches none of the caller's memory, and so can be left to itself."""
    return call_interruptible(call, lambda _: None)


def call_cancellable(call: Callable[[Any], T]) -> T:
    """For a call that takes a ckpt_progress_fn. Ctrl-C cancels it, and waits for it to end."""
    stop, progress = cancelling_progress()

    def cancel(going: Future[T]) -> None:
        stop.set()
        wait([going])

    return call_interruptible(lambda: call(progress), cancel)
