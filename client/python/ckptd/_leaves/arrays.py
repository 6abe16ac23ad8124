"""Arrays of either kind: NumPy's are handled here, and PyTorch's are passed on to `tensors`.

That module imports PyTorch, so this one imports it only once there is a tensor.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._errors import Error, InvalidArgument, quote, unsupported
from .._native.views import Shape
from .memory import Array, Info, Pieces
from .values import dtype_from_json, dtype_to_json


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Pieces) or is_tensor(value)


def is_dtensor(value: object) -> bool:
    if not is_tensor(value):
        return False
    from . import wrappers

    return wrappers.is_dtensor(value)


def is_composite(value: Any) -> bool:
    if not (is_tensor(value) or isinstance(value, Pieces)):
        return False
    from . import tensors

    return tensors.is_composite(value)


def can_be_filled(value: Any) -> bool:
    """A broadcast array has less memory than elements, and autograd may still need its results."""
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable) and 0 not in value.strides
    return not (is_composite(value) or value.is_meta or value.requires_grad or 0 in value.stride())


def describe(value: Any, path: str, written: bool = False) -> Array:
    if not isinstance(value, np.ndarray):
        from . import tensors

        return tensors.describe(value, path)
    dtype = value.dtype
    if dtype.hasobject or isinstance(value, np.ma.MaskedArray):
        raise unsupported(path, f"is a {type(value).__name__} of dtype {dtype}")
    if written and not value.flags.writeable:
        raise InvalidArgument(f"{quote(path)} is read-only, so it cannot be restored in place")
    memory: Any = value
    size = max(dtype.itemsize, 1)
    if not dtype.isnative or any(stride % size for stride in value.strides):
        memory = value.astype(dtype.newbyteorder("="), order="C")
    name = (
        memory.dtype.name if dtype.kind not in "SUV" or dtype.isbuiltin == 2 else str(memory.dtype)
    )
    return Array(
        kind="numpy",
        info={"dtype": name, "numpy": dtype_to_json(dtype)},
        owner=memory,
        address=memory.ctypes.data,
        itemsize=dtype.itemsize,
        shape=value.shape,
        strides=tuple(stride // size for stride in memory.strides),
        global_shape=value.shape,
        offset=(0,) * value.ndim,
        write_back=None if memory is value else lambda: np.copyto(value, memory),
    )


def allocate(kind: str, info: Info, shape: Shape, device: Any, name: str) -> Any:
    """Where PyTorch is not installed, its tensors come as NumPy arrays."""
    if kind == "numpy":
        return np.empty(shape, dtype_from_json(info["numpy"]))
    try:
        from . import tensors
    except ImportError:
        if device not in (None, "cpu"):
            raise
        try:
            return np.empty(shape, info["dtype"])
        except TypeError:
            raise Error(f"{quote(name)} is {info['dtype']}, which needs PyTorch") from None
    return tensors.allocate(info, shape, device, name)
