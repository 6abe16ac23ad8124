"""A training loop's saves, of which one may be lost without ending the job.

A background save reads in place what it has no room to copy. It is lost if that memory is written
too early, or if the server restarts after the memory has been given back to training. The job's
state is still good then, so the next save blocks until it is durable, which rules out both.

Saves use no collectives. Ranks decide alike because a save fails on all of them or on none, and the
server passes the words of a rank that gave up on to the others.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from .._errors import Error
from .._log import log
from .._native import abi
from .._run import exit_hooks
from .._run.client import RunClient
from .._run.metrics import Metrics
from .._run.save_task import SaveTask
from .guard import OptimizerGuard

# Parts of the library's and the server's messages.
_CHANGED = "changed before it was captured"
_GIVEN_BACK = "it cannot start over"
_PASSED_ON = "gave up the save"
_REVOKED = "was revoked"


def is_loss(error: Error) -> bool:
    """Whether a save that blocks may succeed where this one failed."""
    message = str(error)
    if error.code != "aborted":
        return error.code in ("unavailable", "outcome_unknown")
    if _CHANGED in message or _GIVEN_BACK in message:
        return True
    return _PASSED_ON not in message and _REVOKED not in message


class BackgroundSaver:
    def __init__(self, client: RunClient, guard: OptimizerGuard) -> None:
        self._client = client
        self._guard = guard
        self._unchecked: SaveTask | None = None  # The last background save.
        self._lost = False  # No save has succeeded since the last loss.
        self._writes_early = False  # The job has changed the state under a save, and will again.

    def save(
        self,
        state: Callable[[], object],
        step: int,
        overwrite: bool = False,
        metrics: Metrics | None = None,
    ) -> SaveTask:
        """Returns once training may go on. `state` is called when the last save has ended."""
        client = self._client

        def start() -> SaveTask:
            return client.start_save(
                lambda: client.flatten(state()),
                step,
                copy=True,
                overwrite=overwrite,
                metrics=metrics,
            )

        with client.locked():
            self._check_last()
            client.wait()
            exit_hooks.prepare()
            if self._lost or exit_hooks.may_be_cut_short():
                task = start()
                task.wait_durable()
                self._lost = False
                return task
            try:
                task = start()
            except Error as error:
                if not is_loss(error):
                    raise
                # Another rank lost it before this one had begun, and goes on training.
                task = client.defer_failure(step, error)
            self._unchecked = task
        if self._writes_early or not self._guard.guards_all:
            task.block_or_cancel(abi.CAPTURED)
            if (failure := task.failure_so_far()) and not is_loss(failure):
                task.result()
        self._guard.protect(task)
        return task

    def _check_last(self) -> None:
        if (last := self._unchecked) is None:
            return
        last.block_until(abi.DURABLE)
        self._unchecked = None
        failure = last.failure_so_far()
        if failure is None or not is_loss(failure):
            return
        last.finish(quietly=True)
        self._lost = True
        remedy = "the next save waits until it is durable"
        if _CHANGED in str(failure):
            self._writes_early = True
            remedy += ", and later ones until they are captured"
        log(
            logging.WARNING,
            f"{self._client.url}: step {last.step} was lost, so {remedy}: {failure}",
        )
