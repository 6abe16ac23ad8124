"""An array's memory as the library sees it, whether NumPy or PyTorch owns that."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._native import abi
from .._native.checkpoint import Entry
from .._native.views import Shape, View

Info = dict[str, Any]  # What a tree records of an array. docs/format.md lists the members.
_NATIVE = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
_PAIRS = {"complex128": "F64", "complex32": "F16", "bcomplex32": "BF16"}
PACKED_F4 = "float4_e2m1fn_x2"
_LOGICAL = {stored: name for name, stored in _NATIVE.items()} | {"F4": PACKED_F4}


@dataclass
class Pieces:
    """A rank's part of a tensor, as any number of boxes."""

    shape: Shape  # Of the whole.
    sample: Any  # Any tensor of its class, dtype and device.
    parts: list[tuple[Any, Shape]]  # Tensors, each with its offset in the whole.

    @property
    def dtype(self) -> Any:
        return self.sample.dtype

    @property
    def device(self) -> Any:
        return self.sample.device


@dataclass(slots=True)
class Array:
    """A rank's part of an array, in its own dtype's elements."""

    kind: str  # "torch" or "numpy".
    info: Info
    owner: object
    address: int
    itemsize: int
    shape: Shape
    strides: Shape
    global_shape: Shape
    offset: Shape
    gpu: int | None = None
    replicated: bool = False  # By a DTensor's own account.
    write_back: Callable[[], object] | None = None  # If the memory is only a stand-in.
    pieces: list[Array] | None = None  # If set, they have the memory.

    def boxes(self) -> list[Array]:
        return [self] if self.pieces is None else self.pieces

    def view(self, name: str, flags: int) -> View:
        """A dtype that safetensors lacks gets a last dimension, for the parts of each element."""
        dtype = self.info["dtype"]
        shape, strides, whole, offset = self.shape, self.strides, self.global_shape, self.offset
        if dtype in _NATIVE:
            stored = _NATIVE[dtype]
        elif dtype == PACKED_F4 and shape:
            stored = "F4"
            shape, whole, offset = ((*dims[:-1], 2 * dims[-1]) for dims in (shape, whole, offset))
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        else:
            stored, parts = (_PAIRS[dtype], 2) if dtype in _PAIRS else ("U8", self.itemsize)
            shape, whole, offset = (*shape, parts), (*whole, parts), (*offset, 0)
            strides = (*(stride * parts for stride in strides), 1)
        if self.replicated:
            flags |= abi.VIEW_MAY_DIFFER
        return View(name, self.owner, self.address, stored, shape, strides, whole, offset, flags)


def logical_dtype(entry: Entry) -> str:
    """Of a tensor that no tree describes."""
    return _LOGICAL.get(entry.dtype, entry.dtype)


def logical_shape(entry: Entry, dtype: str) -> Shape:
    if entry.dtype == "F4":
        return (*entry.shape[:-1], entry.shape[-1] // 2)
    return entry.shape if dtype in _NATIVE or dtype == entry.dtype else entry.shape[:-1]
