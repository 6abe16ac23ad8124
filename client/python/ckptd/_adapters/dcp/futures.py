"""Learning whether anybody looked at the failure of a `dcp.async_save`.

DCP puts a failure into a future, and shows that future to the caller only. A storage writer runs
inside the executor's work item, though, so it can find the future on its own stack.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from ..._log import log
from ..._run import exit_hooks


class _Outcome:
    def __init__(self, url: str, step: int, on_failure: Callable[[], object] | None) -> None:
        self.step = step
        self._url, self._on_failure = url, on_failure
        self._ended = self._seen = False
        self._failure: str | None = None

    def end(self, future: Future[Any]) -> None:
        try:
            if (error := vars(future)["_exception"]) is not None:
                if isinstance(error, CheckpointException):
                    error = next(iter(error.failures.values()))[0]
                self._failure = f"dcp.async_save of {self._url}@{self.step} failed: {error}"
                if self._on_failure:
                    self._on_failure()
                log(logging.WARNING, self._failure)
        finally:
            self._on_failure, self._ended = None, True
        if self._seen or not self._failure:
            exit_hooks.discard(self)

    def see(self) -> None:
        self._seen = True
        exit_hooks.discard(self)

    def unseen_failure(self, threads_ended: bool) -> str | None:
        while not self._ended:  # It may be in a signal handler, and so takes no lock.
            time.sleep(0.01)
        if self._seen or not self._failure:
            return None
        return f"{self._failure}; nobody looked at its future"


class _Watched(Future[Any]):
    """`result` and `exception` both end by reading `_exception`, also if they are waiting already
    when a future gets this class."""

    outcome: _Outcome

    @property
    def _exception(self) -> BaseException | None:
        error: BaseException | None = vars(self)["_exception"]
        if error is not None:
            self.outcome.see()
        return error

    @_exception.setter
    def _exception(self, error: BaseException | None) -> None:
        vars(self)["_exception"] = error


def _running_future() -> Any:
    """The future of the work that DCP has given to this thread, if it has."""
    frame, task = inspect.currentframe(), ""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module != "concurrent.futures.thread":
            task = module
        elif isinstance(future := getattr(frame.f_locals.get("self"), "future", None), Future):
            return future if task.startswith("torch.distributed.") else None
        frame = frame.f_back
    return None


def watch(url: str, step: int, on_failure: Callable[[], object] | None) -> bool:
    """Has the exit report this thread's `async_save` if it fails unseen. False if there is none."""
    future = _running_future()
    if future is not None and not isinstance(future, _Watched):
        future.outcome = _Outcome(url, step, on_failure)
        future.__class__ = _Watched
        exit_hooks.add(future.outcome)
        future.add_done_callback(future.outcome.end)
    return future is not None
