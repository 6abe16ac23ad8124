"""Named views of the caller's memory, and the ckpt_state that holds them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from . import abi
from .abi import check, lib
from .handles import Handle

Shape = tuple[int, ...]
_MAX_DIMENSIONS = 64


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


@functools.cache
def dtype_code(name: str) -> int:
    return int(lib.ckpt_dtype_from_name(name.encode()))


@functools.cache
def dtype_name(code: int) -> str:
    return str(lib.ckpt_dtype_name(code).decode())


def name_text(name: abi.Name) -> str:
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
