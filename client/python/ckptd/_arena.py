"""GPU memory for PyTorch that can be given up, and put back at the same addresses."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ._errors import InvalidArgument, make_error
from ._native import abi
from ._native.arguments import c_url
from ._native.handles import Handle
from ._native.interrupts import call_cancellable
from ._native.library import check, lib
from ._native.report import Report, take_report
from ._run.options import ConnectionOptions, check_names, connection_fields
from ._run.urls import Url, url_text

if TYPE_CHECKING:
    from typing_extensions import Unpack


@functools.cache
def _allocator() -> Any:
    plugged = torch.cuda.memory.CUDAPluggableAllocator(
        lib._name, "ckpt_arena_pool_allocate", "ckpt_arena_pool_free"
    )
    # PyTorch calls it for as long as it has any of its memory, which may be until after the exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugged))
    return plugged.allocator()


class _Pool(NamedTuple):
    """One of PyTorch's pools, and the arena that it takes its memory from."""

    arena: Handle
    flags: int
    pool: Any
    device: torch.device


class _Routing(threading.local):
    """Where this thread's allocations go. Only the innermost pool is ever in use, since PyTorch's
    versions differ on which of several they take."""

    def __init__(self) -> None:
        self.chosen: list[_Pool] = []
        self._in_use = contextlib.ExitStack()

    def apply(self) -> None:
        self._in_use.close()
        if self.chosen:
            pool = self.chosen[-1]
            check(lib.ckpt_arena_pool_choose(pool.arena, pool.flags))
            self._in_use.callback(lib.ckpt_arena_pool_choose, None, 0)
            self._in_use.enter_context(torch.cuda.use_mem_pool(pool.pool, pool.device))


_routing = _Routing()


class Arena:
    """Tensors that are made under `use` keep their addresses across `suspend` and `resume`, and so
    CUDA graphs stay valid.

    Args:
        device: the GPU; by default the current one.
    """

    __module__ = "ckptd"  # As users import it.

    def __init__(self, device: int | str | torch.device | None = None) -> None:
        if not torch.cuda.is_available():
            raise make_error("unavailable", "an arena needs a GPU, and PyTorch sees none")
        asked = torch.device("cuda" if device is None else device)
        if asked.type != "cuda":
            raise InvalidArgument(f"an arena's device must be a GPU, not {asked}")
        index = torch.cuda.current_device() if asked.index is None else asked.index
        self.device = torch.device("cuda", index)
        self._handle = Handle(lib.ckpt_arena_destroy)
        check(lib.ckpt_arena_create(index, self._handle.out))
        with torch.cuda.device(index):
            self._pools = {discard: torch.cuda.MemPool(_allocator()) for discard in (False, True)}

    @property
    def suspended(self) -> bool:
        return bool(lib.ckpt_arena_suspended(self._handle))

    @contextlib.contextmanager
    def use(self, *, discard: bool = False) -> Iterator[None]:
        """Takes this thread's new tensors on the arena's GPU from the arena. It may be nested.

        With `discard` they are not saved, and are zeroes after a resume.
        """
        if self.suspended:
            raise make_error("conflict", "the arena is suspended; resume it first")
        flags = abi.ARENA_DISCARD if discard else 0
        _routing.chosen.append(_Pool(self._handle, flags, self._pools[bool(discard)], self.device))
        try:
            _routing.apply()
            yield
        finally:
            _routing.chosen.pop()
            _routing.apply()

    def suspend(self, url: Url, **options: Unpack[ConnectionOptions]) -> Report:
        """Saves the memory as the next step of ckpt://HOST[:PORT]/RUN, pins that, and frees it.

        Nothing may touch the tensors from this call until `resume`. After a failure they are as
        they were. After Ctrl-C, `suspended` says how far it got.
        """
        if _routing.chosen:
            raise InvalidArgument("leave `use` before suspending")
        address = c_url(url_text(url))
        torch.cuda.empty_cache()  # It lies outside the arena, for the driver to copy.
        call = functools.partial(lib.ckpt_arena_suspend, self._handle, address)
        return _move(call, options)

    def resume(self, *, keep: bool = False, **options: Unpack[ConnectionOptions]) -> Report:
        """Puts the memory back. After a failure it is still suspended, and can be tried again.

        Args:
            keep: leave the checkpoint pinned, for other copies of this process.
            options: as for `ckptd.open`. The credentials are by default those of the suspend.
        """
        call = functools.partial(lib.ckpt_arena_resume, self._handle)
        return _move(call, options, bool(keep))


def _move(
    call: Callable[[Any, Any], int | None], given: ConnectionOptions, keep: bool = False
) -> Report:
    check_names(given, ConnectionOptions)
    options = abi.ArenaOptions(keep=keep, **connection_fields(given))

    def move(progress: Any) -> Report:
        options.progress = progress
        return take_report(lambda out: call(ctypes.byref(options), out))

    return call_cancellable(move)
