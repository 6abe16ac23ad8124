"""A save in flight, as users see it."""

from .._native.report import Report
from .save_task import SaveTask


class Save:
    """One rank's save, which goes on in the library's own threads."""

    def __init__(self, task: SaveTask) -> None:
        self.step = task.step
        self._task = task

    def done(self) -> bool:
        """Whether it is durable, or has failed."""
        return self._task.done()

    def wait(self, timeout: float | None = None) -> Report:
        """Returns once the checkpoint, from all ranks, would survive a power cut.

        After a TimeoutError or a KeyboardInterrupt the save goes on.
        """
        return self._task.result(timeout)

    def cancel(self) -> None:
        """Asks it to stop, on every rank. A commit that has begun still finishes."""
        self._task.cancel()
