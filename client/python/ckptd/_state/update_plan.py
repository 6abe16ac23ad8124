"""A restore in two halves, of which only the second writes to the state."""

from __future__ import annotations

import dataclasses

from .._errors import Mismatch, list_some
from .._group import Group
from .._leaves.gpus import headroom, stream_of
from .._native.library import lib
from .._native.report import Report, take_report
from .._native.views import View
from .addresses import Addresses, addresses_in
from .restore_plan import RestorePlan


def _storages_of(views: list[View]) -> Addresses:
    """A tensor's storage may be resized or shared, which frees its memory."""
    found: dict[str, list[int]] = {}
    for view in views:
        if address_of := getattr(view.owner, "data_ptr", None):
            found.setdefault(view.name, []).append(address_of())
    return dict(found)


class UpdatePlan(RestorePlan):
    def fetch(self, group: Group, strict: bool, state: object = None) -> None:
        """Collective. `state` is what has been planned for, if the caller can change that."""
        self._state, self._places = state, addresses_in(state)
        self._storages = _storages_of(self._views)
        self._unread_paths = self.check(group, strict)
        with group.together():
            needed = max(1, headroom(self._gpus)) if self._gpus else 0
            self._fetched = self._stored.checkpoint.fetch(
                self._views, stream_of(self._gpus), needed
            )

    def apply(self) -> Report:
        """It is brief, and Ctrl-C waits for it."""
        for before, now in (
            (self._places, addresses_in(self._state)),
            (self._storages, _storages_of(self._views)),
        ):
            if moved := [name for name in before | now if before.get(name) != now.get(name)]:
                raise Mismatch(
                    f"{list_some(moved)} got other memory after the fetch, so nothing was written; "
                    "fetch again"
                )
        stream = stream_of(self._gpus)
        report = take_report(lambda out: lib.ckpt_update_apply(self._fetched, stream, out))
        for step in self._then:
            step()
        return dataclasses.replace(report, missing=self._missing, unread=self._unread_paths)
