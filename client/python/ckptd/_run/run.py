"""A handle on a run: saving, restoring and loading nested states."""

from __future__ import annotations

import contextlib
import ctypes
import math
import numbers
from collections.abc import Callable, Generator
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import InvalidArgument, InvalidType, NotFound, quote
from .._native import abi
from .._native.arguments import c_url, count
from .._native.interrupts import call_abandonable
from .._native.library import check, lib
from .._native.listing import CheckpointInfo, take_listing
from .._native.report import Report
from .._state.read_ahead import read_tensors
from .._state.restore_plan import RestorePlan
from .._state.stored import StoredState
from .._state.update_plan import UpdatePlan
from . import exit_hooks
from .client import RunClient
from .follow import follow
from .metrics import Metrics
from .options import ConnectionOptions, OpenOptions, check_names, connection_fields
from .save import Save
from .save_task import SaveTask
from .update import Update
from .urls import Url, url_text

if TYPE_CHECKING:
    from typing_extensions import Unpack

Plan = TypeVar("Plan", bound=RestorePlan)


class Run:
    """One rank's handle on a named series of checkpoints. `ckptd.open` makes it."""

    def __init__(self, client: RunClient) -> None:
        self.url, self.rank, self.world_size = client.url, client.rank, client.world_size
        self._client = client
        self._group = client.group

    def save(
        self, state: object, step: int, *, overwrite: bool = False, metrics: Metrics | None = None
    ) -> Report:
        """Saves the state, and returns once the checkpoint, from all ranks, is durable."""
        return self._start(state, step, overwrite, metrics, copy=False).wait_durable()

    def async_save(
        self, state: object, step: int, *, overwrite: bool = False, metrics: Metrics | None = None
    ) -> Save:
        """Returns once the state is captured, and may change again."""
        task = self._start(state, step, overwrite, metrics, copy=True)
        if exit_hooks.may_be_cut_short():
            task.wait_durable()
        task.wait_captured()
        return Save(task)

    def restore(
        self,
        state: object,
        step: int | None = None,
        *,
        select: str | None = None,
        strict: bool = True,
    ) -> Report:
        """Fills the state in place from a step, or from the latest, however that was sharded.

        Collective. With strict=False, keys that only one side has go into the report, but it is
        still a Mismatch if the checkpoint has none of the state's tensors.
        """
        with self._client.find(step) as stored:
            plan, finish = self._plan(RestorePlan, stored, state, select)
            return finish(plan.carry_out(self._group, strict))

    def fetch(
        self,
        state: object,
        step: int | None = None,
        *,
        select: str | None = None,
        strict: bool = True,
    ) -> Update:
        """Brings what the state lacks of a step, or of the latest. Collective.

        The state may stay in use, but must not change or move, until the update's `apply`. The
        result is that of `restore`.
        """
        with self._client.find(step) as stored:
            plan, finish = self._plan(UpdatePlan, stored, state, select)
            plan.fetch(self._group, strict, state)
            return Update(stored.checkpoint.step, lambda: finish(plan.apply()), self._group)

    def load(
        self, step: int | None = None, *, device: Any = "cpu", select: str | None = None
    ) -> Any:
        """Returns a new state, with whole tensors on `device`. Collective."""
        with self._client.find(step) as stored:
            with self._group.together():
                root = stored.root.select(select)
                plan = RestorePlan(stored, root)
                value = plan.load(root, device)
            plan.carry_out(self._group, strict=False)
            if not select:
                self._client.note_resumed(stored)
            return value()

    def tensors(
        self, step: int | None = None, *, select: str | None = None, device: Any = "cpu"
    ) -> Generator[tuple[str, Any], None, None]:
        """Yields each name with its whole tensor, which is the caller's to keep.

        It reads ahead, and holds at most 1 GiB, or two tensors if they are larger. The call is
        collective, and the iteration is not. Plain values and blobs are left out.
        """
        with contextlib.ExitStack() as stack:
            stored = stack.enter_context(self._client.find(step))
            with self._group.together():
                return read_tensors(stored, stored.root.select(select), device, stack.pop_all())

    def follow(
        self, after: int | None = None, *, timeout: float | timedelta | None = None
    ) -> Generator[int, None, None]:
        """Yields each step above `after`, or each of all, and then waits for new ones. Collective.

        The server keeps a step while the loop's body runs. The loop ends once no new step has come
        for `timeout` seconds. It logs a warning if a step was removed before its turn.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not (seconds is None or (isinstance(seconds, numbers.Real) and seconds >= 0)):
            raise InvalidArgument(
                f"timeout is {timeout!r}; it must be a number of seconds, or None"
            )
        first = None if after is None else count(after, "after")
        return follow(self._client, first, math.inf if seconds is None else seconds)

    def checkpoints(self) -> list[CheckpointInfo]:
        """By ascending step. This call and those below wait for the last save, and are not
        collective."""
        return self._client.checkpoints()

    def latest(self) -> int | None:
        """The highest step, or None if the run has no checkpoint."""
        return max((one.step for one in self.checkpoints()), default=None)

    def best(self) -> int:
        """The best step by this handle's `keep_best`, or else by that of the run's last save.

        Raises NotFound if there is none, since to `load`, None would mean the latest.
        """
        stored = [one for one in self.checkpoints() if not one.damaged]
        if self._client.best_rule is None:
            best = next((one.step for one in stored if one.best), None)
            why = "its last save had no keep_best, or no checkpoint has a number for that metric"
        else:
            _, metric, highest = self._client.best_rule
            values = {one.step: one.metrics.get(metric, math.nan) for one in stored}
            ranked = [step for step, value in values.items() if not math.isnan(value)]
            best = (max if highest else min)(ranked, key=values.__getitem__, default=None)
            why = f"no checkpoint has a number for {quote(metric)}"
        if best is None:
            raise NotFound(f"{self.url} has no best step, since {why}")
        return best

    def pin(self, step: int) -> None:
        """Protects a step from retention, removal, overwriting and rewinding."""
        self._change(lib.ckpt_run_set_pinned, step, 1)

    def unpin(self, step: int) -> None:
        self._change(lib.ckpt_run_set_pinned, step, 0)

    def remove(self, step: int) -> None:
        self._change(lib.ckpt_run_remove, step)

    def rewind(self, step: int) -> None:
        """Removes the steps above this one, all or none. A pinned one is a conflict."""
        self._change(lib.ckpt_run_rewind, step, None)

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._client.wait()

    def close(self) -> None:
        """As `wait`, but a save whose wait was interrupted by Ctrl-C is cancelled."""
        self._client.close()

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _plan(
        self, kind: type[Plan], stored: StoredState, state: object, select: str | None
    ) -> tuple[Plan, Callable[[Report], Report]]:
        """Collective. The function is for when the plan has been carried out."""
        with self._group.together():
            root = stored.root.select(select)
            plan = kind(stored, root)
            change = plan.fill(state, root, root.path)
            if change and not isinstance(state, dict | list | set):
                raise InvalidType(
                    f"a {type(state).__name__} cannot be changed in place; put it in a dict"
                )
        plan.require_some_of_each_part(self._group)

        def finish(report: Report) -> Report:
            if change and change() is not state:
                raise InvalidType("the stored value is of another type than the state; use load()")
            if not select:
                self._client.note_resumed(stored)
            return report

        return plan, finish

    def _change(self, function: Any, step: int, *arguments: object) -> None:
        number, run = count(step, "the step"), self._client.settled_handle()
        call_abandonable(lambda: check(function(run, number, *arguments)))

    def _start(
        self, state: object, step: int, overwrite: bool, metrics: Metrics | None, copy: bool
    ) -> SaveTask:
        client = self._client
        return client.start_save(
            lambda: client.flatten(state), step, copy=copy, overwrite=overwrite, metrics=metrics
        )


def runs(url: Url, **options: Unpack[ConnectionOptions]) -> list[str]:
    """The names of a server's runs that have checkpoints, or of those at and under the URL's."""
    check_names(options, ConnectionOptions)
    address, fields = c_url(url_text(url)), abi.RunOptions(**connection_fields(options))
    stored = take_listing(lambda visit: lib.ckpt_list(address, ctypes.byref(fields), visit, None))
    return sorted({one.run for one in stored} - {""})


def open(url: Url, **options: Unpack[OpenOptions]) -> Run:
    """Opens ckpt://HOST[:PORT]/RUN, or a folder. The run need not exist. Collective over `group`.

    A folder is an os.PathLike, or a str that starts with "/", "./", "../" or "~".

    Args:
        keep_last: after each save, remove all but this many checkpoints. By default all are kept.
        keep_every: keep the steps that are multiples of this.
        keep_best: keep the best by a metric of the saves, as in (3, "loss", "min"). Once any of
            these three is given, only the latest checkpoint and what some rule keeps will stay.
        group: a process group; by default the world, if there is one; None to work alone.
        transport: by default "auto"; or "rdma", "shm", "tcp" or "gds", which never falls back.
        timeout: the seconds that anything may go without progress. By default 60.
        gpu_budget: the most bytes of each GPU that a background save may copy the state into. By
            default, what training has left spare. 0 for none.
        host_budget: likewise, of pinned host memory. By default 256 MiB, or a share of the host's
            free memory if the job would otherwise wait for the store.
        compression: by default "auto", which compresses unless that would slow the save; or "on"
            or "off". It is lossless.
        incremental: refer to the blocks that the latest checkpoint has, rather than send them.
            By default True.
        deltas: store each tensor as its difference from the last save, where that is much smaller.
            The handle then keeps a copy of the state within those budgets. By default False.
        token_file, tls_ca, tls_cert, tls_key: paths. Each that is not given is taken from the
            environment: CKPT_TOKEN_FILE, CKPT_TLS_CA and so on.
    """
    return Run(RunClient.open(url, options))
