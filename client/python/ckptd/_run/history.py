"""A job's history in a run, for adapters that open the run anew for each save and restore."""

from __future__ import annotations

import dataclasses
import os

from .._native import abi

_MOST_RESTORED = 64


@dataclasses.dataclass
class JobHistory:
    """It can be pickled, so another process can save for the job.

    Until it is `known`, a save may follow any checkpoint. From then on, the run's latest must be
    one that the job has saved or restored.
    """

    job: bytes = dataclasses.field(default_factory=lambda: os.urandom(16))
    known: bool = False
    restored: list[tuple[int, bytes]] = dataclasses.field(default_factory=list)

    def note_restored(self, step: int, checkpoint_id: bytes) -> None:
        others = {one for one in self.restored if one[0] != step}
        self.restored = sorted({*others, (step, checkpoint_id)})[-_MOST_RESTORED:]
        self.known = True

    def fill(self, options: abi.SaveOptions) -> None:
        ids = [abi.Id.from_buffer_copy(checkpoint_id) for _, checkpoint_id in self.restored]
        options.job, options.standalone = abi.Id.from_buffer_copy(self.job), not self.known
        options.restored, options.restored_count = (abi.Id * len(ids))(*ids), len(ids)


_histories: dict[str, JobHistory] = {}


def history_in(url: str) -> JobHistory:
    """That of this process."""
    return _histories.setdefault(url, JobHistory())
