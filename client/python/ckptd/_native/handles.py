"""Owners for the C handles, and the calls on them."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from .._errors import InvalidArgument, Unavailable, quote
from . import abi
from .abi import check, lib
from .interrupts import call_abandonable, call_cancellable

Shape = tuple[int, ...]

_MAX_DIMENSIONS = 64


@dataclass(frozen=True)
class Report:
    """What one rank's save or restore did. ckpt.h describes each field."""

    step: int
    id: str
    bytes: int
    bytes_sent: int
    bytes_staged: int
    bytes_copied_on_gpu: int
    bytes_copied_to_host: int
    seconds: float
    seconds_to_capture: float
    transport: str
    registration: str
    fallback: str
    missing: list[str]
    unread: list[str]
    differing: list[str]
    bytes_discarded: int
    bytes_outside: int


class View(NamedTuple):
    """A ckpt_view. `owner` keeps its memory alive."""

    name: str
    owner: object
    address: int
    dtype: str
    shape: Shape
    strides: Shape
    global_shape: Shape
    offset: Shape
    flags: int


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    flags: int


class Handle:
    """Frees a C handle once no thread refers to it."""

    def __init__(self, free: Callable[[Any], None], pointer: int | None = None) -> None:
        self._as_parameter_ = ctypes.c_void_p(pointer)
        self._free = free

    @property
    def out(self) -> Any:
        return ctypes.byref(self._as_parameter_)

    def __del__(self) -> None:
        self._free(self._as_parameter_)


def milliseconds(timeout: float | timedelta) -> int:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds > 0:
        raise InvalidArgument(f"timeout is {timeout}; it must be a positive number of seconds")
    return math.ceil(min(seconds, 1e9) * 1000)


def c_string(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidArgument(f"{what} {quote(text)} has a NUL character")
    return text.encode(errors="surrogatepass")


@functools.cache
def dtype_code(name: str) -> int:
    return int(lib.ckpt_dtype_from_name(name.encode()))


@functools.cache
def _dtype_name(code: int) -> str:
    return str(lib.ckpt_dtype_name(code).decode())


def _text(name: abi.Name) -> str:
    return ctypes.string_at(name.data, name.length).decode()


def blob_view(name: str, data: bytes | bytearray, flags: int) -> View:
    if isinstance(data, bytearray):
        address = ctypes.addressof((ctypes.c_char * len(data)).from_buffer(data))
    else:
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    size = (len(data),)
    return View(name, data, address, "U8", size, (1,), size, (0,), flags | abi.BLOB)


def make_state(views: Iterable[View], base: Handle | None = None) -> Handle:
    state = Handle(lib.ckpt_state_free, lib.ckpt_state_copy(base) if base else lib.ckpt_state_new())
    numbers = (ctypes.c_int64 * (4 * _MAX_DIMENSIONS))()
    start = ctypes.addressof(numbers)
    c = abi.View(shape=start)
    pointer = ctypes.addressof(c)
    for view in views:
        ndim = c.ndim = len(view.shape)
        if ndim <= _MAX_DIMENSIONS:  # The library refuses more, by name.
            lists = (*view.shape, *view.strides, *view.global_shape, *view.offset)
            struct.pack_into(f"{4 * ndim}q", numbers, 0, *lists)
        c.strides, c.global_shape, c.offset = start + 8 * ndim, start + 16 * ndim, start + 24 * ndim
        name = c.name = view.name.encode()
        c.name_length, c.data, c.flags = len(name), view.address, view.flags
        c.dtype = dtype_code(view.dtype)
        check(lib.ckpt_state_add(state, pointer))
    return state


def take_report(call: Callable[[Any], int | None]) -> Report:
    """`call` gets the place for a ckpt_report, and returns a ckpt_error."""
    out = ctypes.POINTER(abi.Report)()
    check(call(ctypes.byref(out)))
    c = out.contents
    try:
        return Report(
            step=c.step,
            id=bytes(c.id).hex(),
            bytes=c.bytes,
            bytes_sent=c.bytes_sent,
            bytes_staged=c.bytes_staged,
            bytes_copied_on_gpu=c.bytes_copied_on_gpu,
            bytes_copied_to_host=c.bytes_copied_to_host,
            seconds=c.seconds,
            seconds_to_capture=c.seconds_to_capture,
            transport=c.transport.decode(),
            registration=c.registration.decode(),
            fallback=c.fallback.decode(errors="replace"),
            missing=[_text(name) for name in c.missing[: c.missing_count]],
            unread=[_text(name) for name in c.unread[: c.unread_count]],
            differing=[_text(name) for name in c.differing[: c.differing_count]],
            bytes_discarded=c.bytes_discarded,
            bytes_outside=c.bytes_outside,
        )
    finally:
        lib.ckpt_report_free(out)


_reached: set[str] = set()


def open_run(url: str, options: abi.RunOptions, patient: bool = False) -> Handle:
    """If `patient`, it waits for a run's server that has answered before."""
    run, address = Handle(lib.ckpt_run_free), c_string(url, "the URL")
    deadline = time.monotonic() + (options.timeout_ms / 1000 if patient and url in _reached else 0)
    while True:
        try:
            call_abandonable(
                lambda: check(lib.ckpt_run_open(address, ctypes.byref(options), run.out))
            )
        except Unavailable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.2)
        else:
            _reached.add(url)
            return run


class Checkpoint:
    """A checkpoint that has been found. The server keeps it while this lives."""

    def __init__(self, run: Handle, which: int | bytes) -> None:
        """`which` is a step, LATEST or an id."""
        handle = self._handle = Handle(lib.ckpt_checkpoint_free)
        find = lib.ckpt_find if isinstance(which, int) else lib.ckpt_find_id
        call_abandonable(lambda: check(find(run, which, handle.out)))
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
                name = _text(c.name)
                found[name] = Entry(name, _dtype_name(c.dtype), tuple(c.shape[: c.ndim]), c.flags)

        visitor = abi.VisitEntry(visit)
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

    def close(self) -> None:
        del self._handle
