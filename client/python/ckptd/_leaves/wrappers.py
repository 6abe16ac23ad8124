"""Tensor subclasses that have no memory of their own, and hold other tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch

# What torchao computes from a float8 weight after each step.
_CACHES = ("_precomputed_scale",)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(value: Any) -> Any:
    """A DTensor's part on this rank, or any other value itself."""
    return value._local_tensor if is_dtensor(value) else value


def is_wrapper(value: object) -> bool:
    return hasattr(type(value), "__tensor_flatten__") and not is_dtensor(value)


def _has_numbers(context: object) -> bool:
    if isinstance(context, dict):
        context = list(context.values())
    if isinstance(context, list | tuple | set):
        return any(map(_has_numbers, context))
    if hasattr(context, "__dataclass_fields__"):
        return _has_numbers([getattr(context, name) for name in context.__dataclass_fields__])
    return type(context) in (int, float, complex)


def unwrapped(value: Any) -> Any:
    """The one tensor that a wrapper stands for, if it only changes how that is used.

    A wrapper with other tensors, or with numbers of its own, such as scales, is returned as it is.
    """
    while is_wrapper(value) and not value.is_nested:
        names, context = value.__tensor_flatten__()
        inner = [getattr(value, name) for name in names if name not in _CACHES]
        if len(inner) != 1 or not isinstance(inner[0], torch.Tensor) or _has_numbers(context):
            break
        if (inner[0].shape, inner[0].dtype) != (value.shape, value.dtype):
            break
        value = inner[0]
    return value


def drop_caches(value: Any) -> None:
    """For a tensor that has been restored."""
    if is_wrapper(local := local_part(value)):
        vars(local).update(dict.fromkeys(vars(local).keys() & _CACHES))
