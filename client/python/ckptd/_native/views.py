"""Named views of the caller's memory, and the ckpt_state that holds them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from . import abi
from .handles import Handle
from .library import check, lib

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


def name_text(holder: abi.Name | abi.Entry) -> str:
    """A name may hold a NUL, at which ctypes would end it."""
    if isinstance(holder, abi.Name):
        field, length = abi.Name.data, holder.length
    else:
        field, length = abi.Entry.name, holder.name_length
    return ctypes.string_at(ctypes.c_void_p.from_buffer(holder, field.offset), length).decode()


def blob_view(name: str, data: bytes | bytearray, flags: int) -> View:
    if isinstance(data, bytearray):
        address = ctypes.addressof((ctypes.c_char * len(data)).from_buffer(data))
    else:
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    size = (len(data),)
    return View(name, data, address, "U8", size, (1,), size, (0,), flags | abi.VIEW_BLOB)


@functools.cache
def _four_lists(ndim: int) -> struct.Struct:
    """Each list is padded to the most dimensions."""
    return struct.Struct(f"{ndim}q{8 * (_MAX_DIMENSIONS - ndim)}x" * 4)


def make_state(views: Iterable[View], base: Handle | None = None) -> Handle:
    state = Handle(lib.ckpt_state_free, lib.ckpt_state_copy(base) if base else lib.ckpt_state_new())
    numbers = (ctypes.c_int64 * _MAX_DIMENSIONS * 4)()
    c = abi.View(shape=numbers[0], strides=numbers[1], global_shape=numbers[2], offset=numbers[3])
    pointer = ctypes.byref(c)
    for view in views:
        ndim = c.ndim = len(view.shape)
        if ndim <= _MAX_DIMENSIONS:  # The library refuses more, by name.
            lists = (*view.shape, *view.strides, *view.global_shape, *view.offset)
            _four_lists(ndim).pack_into(numbers, 0, *lists)
        name = c.name = view.name.encode()
        c.name_length, c.data, c.flags = len(name), view.address, view.flags
        c.dtype = dtype_code(view.dtype)
        check(lib.ckpt_state_add(state, pointer))
    return state
