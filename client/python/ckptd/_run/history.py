"""A job's history in a run, for adapters that open the run anew for each save and restore."""

from __future__ import annotations

import dataclasses
import os

from .._native import abi
from .urls import run_name

_MOST_RESTORED = 64


@dataclasses.dataclass
class JobHistory:
    """The run's latest checkpoint must be one that the job has saved or restored.

    It can be pickled, so another process can save for the job.
    """

    job: bytes = dataclasses.field(default_factory=lambda: os.urandom(16))
    restored: list[tuple[int, bytes]] = dataclasses.field(default_factory=list)

    def note_restored(self, step: int, checkpoint_id: bytes) -> None:
        self.restored = sorted({*self.restored, (step, checkpoint_id)})[-_MOST_RESTORED:]

    def fill(self, options: abi.SaveOptions) -> None:
        ids = [abi.Id.from_buffer_copy(checkpoint_id) for _, checkpoint_id in self.restored]
        options.job = abi.Id.from_buffer_copy(self.job)
        options.restored, options.restored_count = (abi.Id * len(ids))(*ids), len(ids)


_histories: dict[str, JobHistory] = {}


def history_in(url: str) -> JobHistory:
    """That of this process. Ids are unique, so runs of one name on two servers can share it."""
    return _histories.setdefault(run_name(url), JobHistory())
