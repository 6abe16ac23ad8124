"""A restore in two halves, of which only the second writes to the state."""

from __future__ import annotations

import dataclasses

from .._errors import Mismatch, list_some
from .._group import Group
from .._leaves.gpus import headroom, stream_of
from .._native.library import lib
from .._native.report import Report, take_report
from .addresses import Addresses
from .restore_plan import RestorePlan


class UpdatePlan(RestorePlan):
    def fetch(self, group: Group, strict: bool, state: object = None) -> None:
        """Collective. `state` is what has been planned for, if the caller can change that."""
        self._unread_paths = self.check(group, strict)
        with group.together():
            self._places = Addresses(state, self._views)
            needed = max(1, headroom(self._gpus)) if self._gpus else 0
            self._fetched = self._stored.checkpoint.fetch(
                self._views, stream_of(self._gpus), needed
            )

    def apply(self) -> Report:
        """It is brief, and Ctrl-C waits for it."""
        if moved := self._places.moved():
            raise Mismatch(
                f"{list_some(moved)} got other memory after the fetch, so nothing was written; "
                "fetch again"
            )
        stream = stream_of(self._gpus)
        report = take_report(lambda out: lib.ckpt_update_apply(self._fetched, stream, out))
        for step in self._then:
            step()
        return dataclasses.replace(report, missing=self._missing, unread=self._unread_paths)
