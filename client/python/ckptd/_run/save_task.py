"""A save in flight, as adapters drive it. Users get it wrapped in a `Save`."""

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


class SaveTask:
    """One rank's save, which goes on in the library's own threads.

    It is *captured* once the job's memory may change, and later *durable*. A *held* save is not
    committed, on any rank, until `commit` is called. A failure is *seen* once a call has raised it;
    one that is never seen gives the process exit status 1.
    """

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
        self.held = held
        self.interrupted = False  # Ctrl-C ended the last wait for it, so closing cancels it.
        for other in exit_hooks.pending():
            if isinstance(other, SaveTask):
                other.release_if_done()
        exit_hooks.add(self)

    @classmethod
    def failed(cls, step: int, error: Error) -> SaveTask:
        """A save that could not start, for a later call to raise."""
        save = cls(None, step, FlatState(), held=False)
        save._outcome = error.code, f"saving step {step}: {error}"
        return save

    @property
    def inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from."""
        return self._process != os.getpid()

    def done(self) -> bool:
        """Whether it is durable, or has failed."""
        return self._reached(abi.DURABLE, 0)

    def result(self, timeout: float | None = None) -> Report:
        """Waits until it is durable, or raises its failure. It goes on after Ctrl-C."""
        if not self.block_until(abi.DURABLE, timeout):
            raise TimeoutError(f"step {self.step} is still being saved after {timeout} s")
        self._seen = True
        outcome = self._collect()
        if not isinstance(outcome, Report):
            raise make_error(*outcome)
        replicas, self._replicas = self._replicas, set()
        if drifted := [name for name in outcome.differing if name in replicas]:
            message = f"the replicas of {list_some(drifted)} differ; the lowest rank's are saved"
            warnings.warn(f"step {self.step}: {message}", RuntimeWarning, stacklevel=3)
        return outcome

    def cancel(self) -> None:
        """As `stop`, and the failure counts as seen."""
        self._seen = True
        self.stop()

    def stop(self) -> None:
        """Asks it to stop, on every rank. A commit that has begun still finishes."""
        if handles := self._handles:
            lib.ckpt_save_cancel(handles[0])

    def mark_seen(self) -> None:
        """For an adapter whose framework will raise the failure."""
        self._seen = True

    def _reached(self, moment: int, milliseconds: int) -> bool:
        if self.inherited:
            raise InvalidArgument("the save belongs to the process that this one was forked from")
        handles = self._handles
        if handles and not lib.ckpt_save_reached(handles[0], moment, milliseconds):
            return False
        self._memory = None
        return True

    def block_until(self, moment: int, timeout: float | None = None) -> bool:
        """Waits for abi.CAPTURED or abi.DURABLE. A failure ends the wait, and stays unseen."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self.interrupted = False
        try:
            while not self._reached(
                moment, int(1000 * min(0.1, max(0, deadline - time.monotonic())))
            ):
                if time.monotonic() >= deadline:
                    return False
        except KeyboardInterrupt:
            self.interrupted = True
            raise
        return True

    def block_or_cancel(self, moment: int) -> None:
        """As `block_until`, but Ctrl-C cancels a save that may still read the job's memory."""
        try:
            self.block_until(moment)
        except BaseException:
            if moment == abi.CAPTURED or not self._reached(abi.CAPTURED, 0):
                self.cancel()  # The caller will not know to leave its memory alone.
            raise

    def wait_captured(self) -> None:
        """Raises a failure that came before the capture."""
        self.block_or_cancel(abi.CAPTURED)
        if self._failed_before_capture():
            self.result()

    def wait_durable(self) -> Report:
        """It can start over for as long as nobody is told that it is captured."""
        self.block_or_cancel(abi.DURABLE)
        return self.result()

    def _failed_before_capture(self) -> bool:
        handles = self._handles
        if not handles:
            return self.failure_so_far() is not None
        error = lib.ckpt_save_wait_captured(handles[0], 0)
        lib.ckpt_error_free(error)
        return bool(error)

    def failure_so_far(self) -> Error | None:
        """It does not wait, and the failure does not count as seen."""
        outcome = self._collect() if self.done() else None
        return make_error(*outcome) if isinstance(outcome, tuple) else None

    def commit(self) -> None:
        """Lets a held save go on."""
        self.held = False
        if handles := self._handles:
            lib.ckpt_save_commit(handles[0])

    def release_if_done(self) -> None:
        """Frees the handles and the memory of a save that nobody has waited for."""
        if self._handles and self.done():
            self._collect()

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

    def finish(self, quietly: bool = False) -> None:
        """Waits for the end, and raises a failure that nobody has seen."""
        with contextlib.suppress(Error) if self._seen or quietly else contextlib.nullcontext():
            self.result()

    def unseen_failure(self, threads_ended: bool) -> str | None:
        if self.interrupted:
            self.cancel()
        elif self.held and threads_ended:
            self.stop()
        self.block_until(abi.DURABLE)
        failure = self.failure_so_far()
        return f"the last save failed: {failure}" if failure and not self._seen else None
