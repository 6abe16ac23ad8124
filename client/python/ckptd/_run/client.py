"""The inner API, on which `Run` and every adapter are built.

To save:

    client = RunClient.open(url, options)
    task = client.start_save(lambda: client.flatten(state), step, copy=True, hold=True)
    task.wait_captured()    # The state may change again.
    task.commit()           # Only a held save needs this.
    report = task.result()

To restore:

    with client.find(step) as stored:
        with client.group.together():
            plan = RestorePlan(stored, stored.root)
            plan.fill(state, stored.root, "")
        report = plan.carry_out(client.group, strict=True)
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

from .._errors import Error, InvalidArgument, Mismatch, NotFound, list_some, quote
from .._group import Group
from .._leaves.gpus import headroom, stream_of
from .._log import log
from .._native import abi
from .._native.arguments import count
from .._native.checkpoint import Checkpoint
from .._native.connect import open_run
from .._native.handles import Handle
from .._native.interrupts import call_abandonable, call_interruptible
from .._native.library import check, lib
from .._native.listing import CheckpointInfo, take_listing
from .._native.views import make_state
from .._state.flatten import FlatState, flatten
from .._state.stored import StoredState
from . import exit_hooks
from .history import JobHistory, history_in
from .metrics import Metrics, add_metrics
from .options import (
    ConnectionOptions,
    OpenOptions,
    best_rule,
    budget,
    check_names,
    run_fields,
    value_of,
)
from .save_task import SaveTask
from .urls import Url, elsewhere, place_of, url_text

if TYPE_CHECKING:
    from .._state.flatten_cache import CachingFlattener

# A state with no GPU part has only the host to be copied to.
_HOST_BUDGET_WITHOUT_GPU = 256 << 20


class RunClient:
    """One rank's connection to a run.

    `open` makes it over a process group. The constructor uses no collective, for a framework that
    hands each rank its number and a common `attempt`; `find` then works alone.

    Args:
        must_resume: until it has restored, it may save only to a new run.
        reopens: the framework opens the run for each use. So opening rides out a restart of the
            server.
    """

    def __init__(
        self,
        url: Url,
        options: OpenOptions,
        rank: int,
        size: int,
        attempt: bytes,
        *,
        must_resume: bool = False,
        reopens: bool = False,
    ) -> None:
        check_names(options, OpenOptions)
        run_options = abi.RunOptions(
            rank=rank,
            world_size=size,
            attempt=abi.Id.from_buffer_copy(attempt),
            must_resume=must_resume,
            **run_fields(options),
        )
        self.url, self.rank, self.world_size = url_text(url), rank, size
        self.best_rule = best_rule(options)
        self._metric_checked = False
        self.group = Group(None)
        self._gpu_budget = budget(options, "gpu_budget")
        self._host_budget = budget(options, "host_budget")
        self._deltas = bool(run_options.deltas)
        self._flattener: CachingFlattener | None = None
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._last: SaveTask | None = None
        self._handle: Handle | None = open_run(self.url, run_options, patient=reopens)

    @classmethod
    def open(
        cls, url: Url, options: OpenOptions, *, must_resume: bool = False, reopens: bool = False
    ) -> RunClient:
        """Collective over the group that the options name."""
        group = Group(value_of(options, "group"))
        with group.together():
            url = url_text(url)
            place = place_of(url)
        first = group.share(os.urandom(16) + place if group.rank == 0 else b"", 32)
        attempt = first[:16]
        with group.together():
            if place != first[16:]:
                raise elsewhere(url, group.rank)
        with group.together():
            client = cls(
                url,
                options,
                group.rank,
                group.size,
                attempt,
                must_resume=must_resume,
                reopens=reopens,
            )
        client.group = group
        return client

    @classmethod
    def open_reader(
        cls, url: Url, options: ConnectionOptions, *, reopens: bool = False
    ) -> RunClient:
        """For a rank that reads by itself, whatever process groups there are."""
        check_names(options, ConnectionOptions)
        return cls(url, cast(OpenOptions, options), 0, 1, os.urandom(16), reopens=reopens)

    def flatten(self, state: object) -> FlatState:
        """It is quick if the state's tensors are those of the last call."""
        if "torch" not in sys.modules:
            return flatten(state)
        if self._flattener is None:
            from .._state.flatten_cache import CachingFlattener

            self._flattener = CachingFlattener()
        return self._flattener.flatten(state)

    def start_save(
        self,
        build: Callable[[], FlatState],
        step: int,
        *,
        copy: bool,
        overwrite: bool = False,
        hold: bool = False,
        history: JobHistory | None = None,
        metrics: Metrics | None = None,
    ) -> SaveTask:
        """Waits for the last save, and starts the next. It uses no collective.

        Args:
            build: gives what to save. If it raises, the save fails on the other ranks too.
            copy: copy what the budgets allow, so that the state is captured sooner.
            hold: no rank's part is committed until this rank calls the task's `commit`.
            history: says which checkpoint the save may follow, in place of this client's own.
        """
        run = self._live_handle()
        step = count(step, "the step")
        with self._lock:
            self.wait()
            try:
                flat = build()
                state, options = make_state(flat.views, flat.base), self._save_options(flat, copy)
                add_metrics(metrics, options)
            except Exception as error:
                reason = str(error).replace("\0", "").encode(errors="replace")
                call_abandonable(lambda: lib.ckpt_save_decline(run, step, reason))
                raise
            self._check_metric(metrics)
            options.overwrite, options.hold = bool(overwrite), hold
            if history:
                history.fill(options)

            def start() -> SaveTask:
                handle = Handle(lib.ckpt_save_free)
                check(lib.ckpt_save_start(run, step, state, ctypes.byref(options), handle.out))
                return SaveTask((handle, run), step, flat, hold)

            def cancel(call: Future[SaveTask]) -> None:
                if call.exception() is None:
                    call.result().cancel()

            task = call_interruptible(start, lambda call: call.add_done_callback(cancel))
            self._last = task
        exit_hooks.prepare()  # Again, since only the main thread can do all of that.
        return task

    def defer_failure(self, step: int, error: Error) -> SaveTask:
        """Makes a save that could not start the last save, so that a later call raises `error`."""
        task = self._last = SaveTask.failed(step, error)
        return task

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """No other thread starts a save during the block."""
        self._live_handle()
        with self._lock:
            yield

    @contextlib.contextmanager
    def find(self, step: int | None) -> Iterator[StoredState]:
        """Collective. Gives a step, or the latest, which the server keeps during the block.

        One rank looks the step up, since a commit could land between the look-ups of several.
        """
        self._live_handle()
        group = self.group
        found = None
        try:
            with group.together():
                self.wait()
                if self.rank == 0:
                    found = self.look_up(step)
            chosen = group.share(found.id if found else b"", 16)
            with group.together():
                found = found or self.look_up(chosen)
                if step is not None and found.step != step:
                    raise Mismatch(
                        f"rank 0 reads step {found.step}, and rank {self.rank} step {step}"
                    )
                stored = StoredState(found, self.rank, self.world_size)
            yield stored
        finally:
            if found:
                found.close()

    def note_resumed(self, stored: StoredState) -> None:
        """This process's whole state comes from it, so its DCP writers may follow it."""
        history_in(self.url).note_restored(stored.checkpoint.step, stored.checkpoint.id)

    def look_up(self, which: int | bytes | None) -> Checkpoint:
        """On this rank alone. `which` is a step, None for the latest, or another rank's id."""
        if not isinstance(which, bytes):
            step = abi.STEP_LATEST if which is None else count(which, "the step")
            return Checkpoint(self._live_handle(), step)
        try:
            return Checkpoint(self._live_handle(), which)
        except NotFound as error:
            raise Error(f"the checkpoint was removed as it was being opened: {error}") from None

    def checkpoints(self) -> list[CheckpointInfo]:
        """On this rank alone, once the last save has ended."""
        run = self.settled_handle()
        return take_listing(lambda visit: lib.ckpt_run_list(run, visit, None))

    def settled_handle(self) -> Handle:
        """For a call of the library's that is to come after the last save."""
        self.wait()
        return self._live_handle()

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._live_handle()
        if last := self._last:
            last.finish()

    def close(self) -> None:
        """As `wait`, but a save whose wait was interrupted by Ctrl-C is cancelled."""
        if self._handle is None or self._process != os.getpid():
            return
        try:
            if self._last and self._last.interrupted:
                self._last.cancel()
            self.wait()
        finally:
            self._handle = self._last = None

    def _live_handle(self) -> Handle:
        if self._process != os.getpid():
            raise InvalidArgument("the run belongs to the process that this one was forked from")
        if self._handle is None:
            raise InvalidArgument("the run is closed")
        return self._handle

    def _check_metric(self, metrics: Metrics | None) -> None:
        """Not every save need have it, so a mistyped name cannot be told for sure."""
        if self._metric_checked or not (metrics and self.best_rule) or self.rank:
            return
        self._metric_checked, metric = True, self.best_rule[1]
        if metric not in metrics:
            log(
                logging.WARNING,
                f"{self.url}: keep_best goes by {quote(metric)}, and this save has only "
                f"{list_some(list(metrics))}, so that rule will not keep it",
            )

    def _save_options(self, flat: FlatState, copy: bool) -> abi.SaveOptions:
        options = abi.SaveOptions(gpu_budget=abi.NO_BUDGET, host_budget=abi.NO_BUDGET)
        options.stream = stream_of(flat.gpus)
        copy = copy or self._deltas  # The budgets are for the next save's references too.
        if copy and flat.gpus:
            options.gpu_budget, options.host_budget = self._gpu_budget, self._host_budget
            options.gpu_headroom = max(1, headroom(flat.gpus))
        elif copy:
            options.host_budget = self._host_budget or _HOST_BUDGET_WITHOUT_GPU
        return options
