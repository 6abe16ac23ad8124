"""A save in flight."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings

from .._errors import Error, InvalidArgument, list_some, make_error
from .._native import abi
from .._native.handles import Handle
from .._native.library import lib
from .._native.report import Report, take_report
from .._state.flatten import FlatState
from . import exit_hooks


class Save:
    """One rank's save, which goes on in the library's own threads."""

    def __init__(
        self, handles: tuple[Handle, Handle] | None, step: int, flat: FlatState, held: bool
    ) -> None:
        self.step = step
        self._handles = handles  # Of the save and its run, until the outcome is collected.
        self._memory: object = flat.views, flat.owners
        self._replicas = flat.replicas
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._outcome: Report | tuple[str, str] | None = None
        self._seen = False
        self._held = held
        self._unwanted = False  # Nobody is to wait for it, so closing cancels it.
        for other in exit_hooks.pending():
            if isinstance(other, Save) and other._handles and other.done():
                other._collect()
        exit_hooks.add(self)

    @classmethod
    def _failed(cls, step: int, error: Error) -> Save:
        """A save that could not start, for a later call to raise."""
        save = cls(None, step, FlatState(), held=False)
        save._outcome = error.code, f"saving step {step}: {error}"
        return save

    def done(self) -> bool:
        """Whether it is durable, or has failed."""
        return self._reached(abi.DURABLE, 0)

    def wait(self, timeout: float | None = None) -> Report:
        """Returns once the checkpoint, from all ranks, would survive a power cut.

        After a TimeoutError or a KeyboardInterrupt the save goes on.
        """
        if not self._await(abi.DURABLE, timeout):
            raise TimeoutError(f"step {self.step} is still being saved after {timeout} s")
        self._seen = True
        outcome = self._collect()
        if not isinstance(outcome, Report):
            raise make_error(*outcome)
        replicas, self._replicas = self._replicas, set()
        if drifted := [name for name in outcome.differing if name in replicas]:
            message = f"the replicas of {list_some(drifted)} differ; the lowest rank's are saved"
            warnings.warn(f"step {self.step}: {message}", RuntimeWarning, stacklevel=2)
        return outcome

    def cancel(self) -> None:
        """Asks it to stop, on every rank. A commit that has begun still finishes."""
        self._seen = True
        self._stop()

    def _stop(self) -> None:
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

    def _await_or_cancel(self, moment: int) -> None:
        try:
            self._await(moment)
        except BaseException:
            if moment == abi.CAPTURED or not self._reached(abi.CAPTURED, 0):
                self.cancel()  # The caller will not know to leave its memory alone.
            raise

    def _await_captured(self) -> None:
        self._await_or_cancel(abi.CAPTURED)
        if self._failed_before_capture():
            self.wait()

    def _await_durable(self) -> Report:
        """It can start over for as long as nobody is told that it is captured."""
        self._await_or_cancel(abi.DURABLE)
        return self.wait()

    def _failed_before_capture(self) -> bool:
        handles = self._handles
        if not handles:
            return self._failure_so_far() is not None
        error = lib.ckpt_save_wait_captured(handles[0], 0)
        lib.ckpt_error_free(error)
        return bool(error)

    def _failure_so_far(self) -> Error | None:
        """It does not wait, and the failure does not count as seen."""
        outcome = self._collect() if self.done() else None
        return make_error(*outcome) if isinstance(outcome, tuple) else None

    def _commit(self) -> None:
        self._held = False
        if handles := self._handles:
            lib.ckpt_save_commit(handles[0])

    def _collect(self) -> Report | tuple[str, str]:
        """Takes the outcome of a save that has ended. The library then counts a failure as seen."""
        with self._lock:
            if handles := self._handles:
                try:
                    self._outcome = take_report(
                        lambda out: lib.ckpt_save_wait_durable(handles[0], 0, out)
                    )
                except Error as error:
                    self._outcome = error.code, str(error)
                self._handles = None
        assert self._outcome is not None
        if self._seen or isinstance(self._outcome, Report):
            exit_hooks.discard(self)
        return self._outcome

    def _settle(self, quietly: bool = False) -> None:
        """Waits for the end, and raises a failure that nobody has seen."""
        with contextlib.suppress(Error) if self._seen or quietly else contextlib.nullcontext():
            self.wait()

    def _unseen_failure(self, threads_ended: bool) -> str | None:
        if self._unwanted:
            self.cancel()
        elif self._held and threads_ended:
            self._stop()
        self._await(abi.DURABLE)
        failure = self._failure_so_far()
        return f"the last save failed: {failure}" if failure and not self._seen else None
