"""Finding a checkpoint, listing its entries and reading them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from . import abi
from .handles import Handle
from .interrupts import call_abandonable, call_cancellable
from .library import check, lib
from .report import Report, take_report
from .views import Shape, View, dtype_name, make_state, name_text


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    flags: int


class Checkpoint:
    """A checkpoint that has been found. The server keeps it while this lives."""

    def __init__(self, run: Handle, which: int | bytes | tuple[abi.Cursor, int]) -> None:
        """`which` is a step, STEP_LATEST, an id, or a cursor and the milliseconds to wait."""
        handle = self._handle = Handle(lib.ckpt_checkpoint_free)
        if isinstance(which, int):
            call_abandonable(lambda: check(lib.ckpt_find(run, which, handle.out)))
        elif isinstance(which, tuple):
            cursor, wait = ctypes.byref(which[0]), which[1]
            call_abandonable(lambda: check(lib.ckpt_follow(run, cursor, wait, handle.out)))
        else:
            wanted = abi.Id.from_buffer_copy(which)
            call_abandonable(lambda: check(lib.ckpt_find_id(run, wanted, handle.out)))
        info = lib.ckpt_checkpoint_info(handle).contents
        self.step: int = info.step
        self.id = bytes(info.id)
        self.world_size: int = info.world_size

    def entries(self, rank: int) -> dict[str, Entry]:
        """The shared entries, and those of this rank."""
        found = {}

        def visit(_context: object, pointer: Any) -> None:
            c = pointer.contents
            if c.rank in (-1, rank):
                name = name_text(c)
                found[name] = Entry(name, dtype_name(c.dtype), tuple(c.shape[: c.ndim]), c.flags)

        visitor = abi.CheckpointEntriesVisitFn(visit)
        call_abandonable(lambda: check(lib.ckpt_checkpoint_entries(self._handle, visitor, None)))
        return found

    def read(self, views: list[View], stream: int = 0, peek: bool = False) -> Report:
        """Nothing is in flight once this has returned or raised. A peek is not a resume."""
        return call_cancellable(
            lambda progress: take_report(lambda out: self.fill(views, stream, progress, out, peek))
        )

    def fill(
        self, views: list[View], stream: int, progress: Any, report: Any = None, peek: bool = True
    ) -> Any:
        """Blocks, and returns a ckpt_error."""
        options = abi.RestoreOptions(stream=stream, progress=progress, relaxed=1, peek=peek)
        return lib.ckpt_checkpoint_restore(
            self._handle, make_state(views), ctypes.byref(options), report
        )

    def fetch(self, views: list[View], stream: int, gpu_headroom: int) -> Handle:
        """Gives a ckpt_update."""
        state, update = make_state(views), Handle(lib.ckpt_update_free)

        def call(progress: Any) -> None:
            options = abi.RestoreOptions(
                stream=stream, progress=progress, relaxed=1, gpu_headroom=gpu_headroom
            )
            check(lib.ckpt_checkpoint_fetch(self._handle, state, ctypes.byref(options), update.out))

        call_cancellable(call)
        return update

    def close(self) -> None:
        del self._handle
