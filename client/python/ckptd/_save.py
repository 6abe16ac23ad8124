"""A save in flight, and waiting for those that are left when the process exits."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import warnings

from . import _abi
from ._abi import check, lib
from ._errors import Error, InvalidArgument, list_some, make_error
from ._flatten import Flat
from ._native import Handle, Report, take_report

# Keeps each save, and the memory that it reads, alive until it has ended.
_in_flight: set[Save] = set()
os.register_at_fork(after_in_child=_in_flight.clear)


class Save:
    """One rank's save, which goes on in the library's own threads."""

    def __init__(self, handle: Handle, run: Handle, step: int, flat: Flat, held: bool) -> None:
        self.step = step
        self._handles: tuple[Handle, Handle] | None = (handle, run)  # Until it is collected.
        self._memory: object = flat.views, flat.owners
        self._replicas = flat.replicas
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._outcome: Report | tuple[str, str] | None = None
        self._seen = False
        self._held = held
        self._unwanted = False  # Nobody is to wait for it, so closing cancels it.
        _in_flight.difference_update([save for save in tuple(_in_flight) if save.done()])
        _in_flight.add(self)

    def done(self) -> bool:
        """Whether it is durable, or has failed."""
        return self._reached(_abi.DURABLE, 0)

    def wait(self, timeout: float | None = None) -> Report:
        """Returns once the checkpoint, from all ranks, would survive a power cut.

        After a TimeoutError or a KeyboardInterrupt the save goes on.
        """
        if not self._await(_abi.DURABLE, timeout):
            raise TimeoutError(f"step {self.step} is still being saved after {timeout} s")
        with self._lock:
            outcome = self._outcome = self._outcome or self._collect()
            self._seen = True
        if not isinstance(outcome, Report):
            raise make_error(*outcome)
        return outcome

    def cancel(self) -> None:
        """Asks it to stop, on every rank. A commit that has begun still finishes."""
        self._seen = True
        if handles := self._handles:
            lib.ckpt_save_cancel(handles[0])

    def _reached(self, moment: int, milliseconds: int) -> bool:
        if self._process != os.getpid():
            raise InvalidArgument("the save belongs to the process that this one was forked from")
        handles = self._handles
        if handles and not lib.ckpt_save_reached(handles[0], moment, milliseconds):
            return False
        self._memory = None
        return True

    def _await(self, moment: int, timeout: float | None = None) -> bool:
        """Also returns if the save has failed, and leaves that for a later call to raise."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._unwanted = False
        try:
            while not self._reached(
                moment, int(1000 * min(0.1, max(0, deadline - time.monotonic())))
            ):
                if time.monotonic() >= deadline:
                    return False
        except KeyboardInterrupt:
            self._unwanted = True
            raise
        return True

    def _await_captured(self) -> None:
        try:
            self._await(_abi.CAPTURED)
        except BaseException:  # The caller will not know to leave its memory alone.
            self.cancel()
            raise
        try:
            if handles := self._handles:
                check(lib.ckpt_save_wait_captured(handles[0], 0))
        except Error:
            self.wait()

    def _commit(self) -> None:
        self._held = False
        if handles := self._handles:
            lib.ckpt_save_commit(handles[0])

    def _collect(self) -> Report | tuple[str, str]:
        assert self._handles is not None
        handle = self._handles[0]
        try:
            report = take_report(lambda out: lib.ckpt_save_wait_durable(handle, 0, out))
        except Error as error:
            return error.code, str(error)
        finally:
            self._handles = None
            _in_flight.discard(self)
        self._outcome = report  # Before the warning, which may be raised.
        if drifted := [name for name in report.differing if name in self._replicas]:
            message = f"the replicas of {list_some(drifted)} differ; the lowest rank's are saved"
            warnings.warn(f"step {self.step}: {message}", RuntimeWarning, stacklevel=3)
        return report

    def _settle(self) -> None:
        """Waits for the end, and raises a failure that nobody has seen."""
        with contextlib.suppress(Error) if self._seen else contextlib.nullcontext():
            self.wait()


@atexit.register
def _wait_at_exit() -> None:
    """Before Python frees the state. The library then reports a failure, and sets the status."""
    for save in tuple(_in_flight):
        if save._unwanted or save._held:
            save.cancel()
        try:
            save._await(_abi.DURABLE)
        except KeyboardInterrupt:
            print(f"ckptd: interrupted while saving step {save.step}", file=sys.stderr, flush=True)
            os._exit(128 + signal.SIGINT)
        if save._seen:
            save._settle()
