"""Choosing the checkpoint that a job starts from, and restoring it."""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from .._errors import Corrupt, Error, NotFound, list_some
from .._native.report import Report
from .._run.client import RunClient
from .._run.options import OpenOptions
from .._run.urls import Url, split_step
from .resume_log import log_resume
from .state import TrainingState
from .weights import Selection


class Resumed(NamedTuple):
    step: int
    report: Report | None


class Resumer:
    """Every method is collective."""

    def __init__(
        self, client: RunClient, state: TrainingState, options: OpenOptions, strict: bool
    ) -> None:
        self._client, self._state, self._options, self._strict = client, state, options, strict

    def from_own_run(self, step: int | None, fallback: bool) -> Resumed | None:
        """None if no step is given, and the run has no checkpoint."""
        client, damaged = self._client, list[int]()
        candidates = self._sound_steps(step, damaged) if fallback else []
        tried = False
        while True:
            wanted = candidates.pop() if candidates else step
            try:
                return self._restore(wanted, damaged, tried)
            except Error as error:
                # Each rank raises its own failure, if it has one.
                if not candidates or client.group.any_of([not isinstance(error, Corrupt)])[0]:
                    raise
            damaged += [] if wanted is None else [wanted]
            tried = True

    def _restore(self, step: int | None, damaged: list[int], overwritten: bool) -> Resumed | None:
        client = self._client
        with contextlib.ExitStack() as stack:
            try:
                stored = stack.enter_context(client.find(step))
            except NotFound:
                if step is None:
                    return None
                raise
            restored = self._state.restore(stored, client.group, self._strict)
            client.note_resumed(stored)
        report = restored.report
        if overwritten and client.group.any_of([bool(report.missing)])[0]:
            raise Error(
                f"step {report.step} lacks {list_some(report.missing) or 'parts of other ranks'}, "
                "which a damaged step may have overwritten; make the state anew, and resume again"
            )
        what = f"resumed step {report.step}"
        if later := sorted(one for one in damaged if one > report.step):
            what += f", since these are damaged: {', '.join(map(str, later))}"
        log_resume(client, what, restored, warn=bool(later))
        return Resumed(report.step, report)

    def _sound_steps(self, highest: int | None, damaged: list[int]) -> list[int]:
        """Ascending. It adds to `damaged` those that are known to be."""
        client, group = self._client, self._client.group
        with group.together():
            stored = client.checkpoints() if group.rank == 0 else []
        listed = json.dumps([(one.step, one.damaged) for one in stored])
        steps = dict(json.loads(group.broadcast(listed.encode())))
        if highest is not None:
            steps = {one: steps[one] for one in steps if highest in steps and one <= highest}
        damaged += [one for one in steps if steps[one]]
        return [one for one in steps if not steps[one]]

    def from_other_run(self, origin: Url, selection: Selection | None) -> Resumed:
        """A fork, or with a selection a warm start. A pushed model has only its weights to give."""
        client, group = self._client, self._client.group
        url, step = split_step(origin)
        options: OpenOptions = {**self._options, "group": group.process_group}
        with contextlib.closing(RunClient.open(url, options)) as other, other.find(step) as stored:
            name = f"{url}@{stored.checkpoint.step}"
            if selection or stored.pushed:
                restored = self._state.restore_weights(
                    stored, group, self._strict, selection or Selection()
                )
                step, what = 0, f"new run, with the weights of {name}"
            else:
                restored = self._state.restore(stored, group, self._strict)
                step, what = (
                    restored.report.step,
                    f"new run, resumed step {restored.report.step} from {name}",
                )
        log_resume(client, what, restored)
        return Resumed(step, restored.report)
