"""A handle on a run: saving, restoring and loading nested states."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .._errors import Error, InvalidArgument, Mismatch, NotFound, quote
from .._group import WORLD, Group
from .._leaves.gpus import headroom, stream_of
from .._native import abi
from .._native.arguments import c_string, count, milliseconds
from .._native.checkpoint import Checkpoint
from .._native.connect import open_run
from .._native.credentials import File, c_paths
from .._native.handles import Handle
from .._native.interrupts import call_abandonable, call_interruptible
from .._native.library import check, lib
from .._native.report import Report
from .._native.views import make_state
from .._state.flatten import FlatState, flatten
from .._state.read_ahead import read_tensors
from .._state.restore_plan import RestorePlan
from .._state.stored import StoredState
from . import exit_hooks
from .save import Save

if TYPE_CHECKING:
    from .._state.flatten_cache import CachingFlattener

# A state with no GPU part has only the host to be copied to.
_HOST_BUDGET_WITHOUT_GPU = 256 << 20


def _budget(value: int | None, what: str) -> int:
    return 0 if value is None else count(value, what) or abi.NO_BUDGET


def split_step(url: str) -> tuple[str, int | None]:
    """The run and the step of ckpt://HOST/RUN[@STEP]."""
    c_string(url, "the URL")
    run, at, step = url.strip().partition("@")
    if at and not (step.isascii() and step.isdigit()):
        raise InvalidArgument(f"the step in {quote(url)} is not a number")
    return run, int(step) if at else None


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `open`, but for the group."""

    keep_last: int | None = None
    transport: str = "auto"
    timeout: float | timedelta = 60.0
    gpu_budget: int | None = None
    host_budget: int | None = None
    incremental: bool = True
    credentials: Mapping[str, File] = field(default_factory=dict, hash=False)
    must_resume: bool = False  # Or else it may save only to a new run.
    # For each use. So opening has to ride out a restart too, and each save stands alone.
    reopens: bool = False


class Run:
    """One rank's handle on a named series of checkpoints. `ckptd.open` makes it."""

    def __init__(self, url: str, settings: Settings, rank: int, size: int, attempt: bytes) -> None:
        options = abi.RunOptions(
            rank=rank,
            world_size=size,
            attempt=abi.Id.from_buffer_copy(attempt),
            keep_last=0 if settings.keep_last is None else count(settings.keep_last, "keep_last"),
            transport=c_string(settings.transport, "the transport"),
            timeout_ms=milliseconds(settings.timeout),
            full_saves=not settings.incremental,
            must_resume=settings.must_resume,
            **c_paths(settings.credentials),
        )
        self.url, self.rank, self.world_size = url, rank, size
        self._gpu_budget = _budget(settings.gpu_budget, "gpu_budget")
        self._host_budget = _budget(settings.host_budget, "host_budget")
        self._standalone = settings.reopens
        self._group = Group(None)
        self._flattener: CachingFlattener | None = None
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._last: Save | None = None
        self._handle: Handle | None = open_run(url, options, settings.reopens)

    def save(self, state: object, step: int, *, overwrite: bool = False) -> Report:
        """Saves the state, and returns once the checkpoint, from all ranks, is durable."""
        save = self._start(lambda: self._flatten(state), step, overwrite, copy=False)
        return save._await_durable()

    def async_save(self, state: object, step: int, *, overwrite: bool = False) -> Save:
        """Returns once the state is captured, and may change again."""
        save = self._start(lambda: self._flatten(state), step, overwrite, copy=True)
        if exit_hooks.may_be_cut_short():
            save._await_durable()
        save._await_captured()
        return save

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
        with self._find(step) as stored:
            with self._group.together():
                root = stored.root.select(select)
                plan = RestorePlan(stored, root)
                change = plan.fill(state, root, root.path)
                if change and not isinstance(state, dict | list | set):
                    raise TypeError(
                        f"a {type(state).__name__} cannot be changed in place; put it in a dict"
                    )
            plan.require_some_of_each_part(self._group)
            report = plan.carry_out(self._group, strict)
            if change and change() is not state:
                raise TypeError("the stored value is of another type than the state; use load()")
            return report

    def load(
        self, step: int | None = None, *, device: Any = "cpu", select: str | None = None
    ) -> Any:
        """Returns a new state, with whole tensors on `device`. Collective."""
        with self._find(step) as stored:
            with self._group.together():
                root = stored.root.select(select)
                plan = RestorePlan(stored, root)
                value = plan.load(root, device)
            plan.carry_out(self._group, strict=False)
            return value()

    def tensors(
        self, step: int | None = None, *, select: str | None = None, device: Any = "cpu"
    ) -> Generator[tuple[str, Any], None, None]:
        """Yields each name with its whole tensor, which is the caller's to keep.

        It reads ahead, and holds at most 1 GiB, or two tensors if they are larger. The call is
        collective, and the iteration is not. Plain values and blobs are left out.
        """
        with contextlib.ExitStack() as stack:
            stored = stack.enter_context(self._find(step))
            with self._group.together():
                return read_tensors(stored, stored.root.select(select), device, stack.pop_all())

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._live()
        if last := self._last:
            last._settle()

    def close(self) -> None:
        """As `wait`, but a save whose wait was interrupted by Ctrl-C is cancelled."""
        if self._handle is None or self._process != os.getpid():
            return
        try:
            if self._last and self._last._unwanted:
                self._last.cancel()
            self.wait()
        finally:
            self._handle = self._last = None

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _flatten(self, state: object) -> FlatState:
        if "torch" not in sys.modules:  # Only tensors are cached.
            return flatten(state)
        if self._flattener is None:
            from .._state.flatten_cache import CachingFlattener

            self._flattener = CachingFlattener()
        return self._flattener.flatten(state)

    def _live(self) -> Handle:
        if self._process != os.getpid():
            raise InvalidArgument("the run belongs to the process that this one was forked from")
        if self._handle is None:
            raise InvalidArgument("the run is closed")
        return self._handle

    def _options(self, flat: FlatState, copy: bool) -> abi.SaveOptions:
        options = abi.SaveOptions(gpu_budget=abi.NO_BUDGET, host_budget=abi.NO_BUDGET)
        options.standalone = self._standalone
        options.stream = stream_of(flat.gpus)
        if copy and flat.gpus:
            options.gpu_budget, options.host_budget = self._gpu_budget, self._host_budget
            options.gpu_headroom = max(1, headroom(flat.gpus))
        elif copy:
            options.host_budget = self._host_budget or _HOST_BUDGET_WITHOUT_GPU
        return options

    def _start(
        self,
        build: Callable[[], FlatState],
        step: int,
        overwrite: bool,
        copy: bool,
        hold: bool = False,
    ) -> Save:
        run = self._live()
        step = count(step, "the step")
        with self._lock:
            self.wait()
            try:
                flat = build()
                state, options = make_state(flat.views, flat.base), self._options(flat, copy)
            except Exception as error:
                reason = str(error).replace("\0", "").encode(errors="replace")
                call_abandonable(lambda: lib.ckpt_save_decline(run, step, reason))
                raise
            options.overwrite, options.hold = bool(overwrite), hold

            def start() -> Save:
                handle = Handle(lib.ckpt_save_free)
                check(lib.ckpt_save_start(run, step, state, ctypes.byref(options), handle.out))
                return Save((handle, run), step, flat, hold)

            def cancel(call: Future[Save]) -> None:
                if call.exception() is None:
                    call.result().cancel()

            save = self._last = call_interruptible(
                start, lambda call: call.add_done_callback(cancel)
            )
        exit_hooks.prepare()  # Again, since only the main thread can do all of that.
        return save

    def _checkpoint(self, which: int | bytes | None) -> Checkpoint:
        """`which` is a step, or the id that another rank found."""
        if not isinstance(which, bytes):
            step = abi.STEP_LATEST if which is None else count(which, "the step")
            return Checkpoint(self._live(), step)
        try:
            return Checkpoint(self._live(), which)
        except NotFound as error:
            raise Error(f"the checkpoint was removed as it was being opened: {error}") from None

    @contextlib.contextmanager
    def _find(self, step: int | None) -> Iterator[StoredState]:
        """One rank looks the step up, since a commit could land between the look-ups of several."""
        self._live()
        group = self._group
        found = None
        try:
            with group.together():
                self.wait()
                if self.rank == 0:
                    found = self._checkpoint(step)
            chosen = group.share(found.id if found else b"", 16)
            with group.together():
                found = found or self._checkpoint(chosen)
                if step is not None and found.step != step:
                    raise Mismatch(
                        f"rank 0 reads step {found.step}, and rank {self.rank} step {step}"
                    )
                stored = StoredState(found, self.rank, self.world_size)
            yield stored
        finally:
            if found:
                found.close()


def open(
    url: str,
    *,
    keep_last: int | None = None,
    group: Any = WORLD,
    transport: str = "auto",
    timeout: float | timedelta = 60.0,
    gpu_budget: int | None = None,
    host_budget: int | None = None,
    incremental: bool = True,
    **credentials: File,
) -> Run:
    """Opens ckpt://HOST[:PORT]/RUN. The run need not exist. Collective over `group`.

    Args:
        keep_last: after each save, remove all but this many checkpoints.
        group: a process group; by default the world, if there is one; None to work alone.
        transport: "auto"; or "rdma", "shm", "tcp" or "gds", which then never falls back.
        timeout: the seconds that anything may go without progress.
        gpu_budget: the most bytes of each GPU that a background save may copy the state into. By
            default, what training has left spare. 0 for none.
        host_budget: likewise, of pinned host memory. By default 256 MiB.
        incremental: refer to the shards that the latest checkpoint has, rather than send them.
        credentials: the paths token_file, tls_ca, tls_cert and tls_key. Each that is not given is
            taken from the environment: CKPT_TOKEN_FILE, CKPT_TLS_CA and so on.
    """
    return open_over(
        Group(group),
        url,
        Settings(keep_last, transport, timeout, gpu_budget, host_budget, incremental, credentials),
    )


def open_over(group: Group, url: str, settings: Settings) -> Run:
    attempt = group.share(os.urandom(16) if group.rank == 0 else b"", 16)
    with group.together():
        run = Run(url, settings, group.rank, group.size, attempt)
    run._group = group
    return run
