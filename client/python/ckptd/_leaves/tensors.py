"""PyTorch's dense tensors and DTensors, as memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import Error, quote, unsupported
from .._native.views import Shape
from .memory import PACKED_F4, Array, Info, Pieces
from .shards import boxes_of_placements
from .wrappers import is_dtensor, is_wrapper, local_part, unwrapped

ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter))
_PROPERTIES: tuple[Callable[[torch.Tensor], Any], ...] = (
    operator.attrgetter("dtype"),
    operator.attrgetter("shape"),
    torch.Tensor.is_neg,
    torch.Tensor.get_device,
    torch.Tensor.stride,
    torch.Tensor.data_ptr,
)


@functools.cache
def short_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _dtensor_pieces(value: Any, path: str) -> Pieces:
    mesh, placements, shape = value.device_mesh, value.placements, tuple(value.shape)
    if any(placement.is_partial() for placement in placements):
        raise unsupported(path, "is a DTensor with a Partial placement", "redistribute it first")
    local, place = unwrapped(local_part(value)), mesh.get_coordinate()
    if place is None:  # This rank is not in the mesh.
        return Pieces(shape, local, [])
    boxes = boxes_of_placements(shape, tuple(mesh.shape), tuple(place), placements)
    ends = [map(operator.add, box.local_offset, box.size) for box in boxes[-1:]]
    if not (tuple(ends[0]) == tuple(local.shape) if boxes else local.numel() == 0):
        raise unsupported(
            path,
            f"is a DTensor whose local shape, {list(local.shape)}, does not fit {placements}",
            "redistribute it first",
        )
    if len(boxes) == 1:
        return Pieces(shape, local, [(local, boxes[0].offset)])
    return Pieces(
        shape,
        local,
        [(narrow(local.detach(), box.local_offset, box.size), box.offset) for box in boxes],
    )


def narrow(tensor: torch.Tensor, offset: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    """Leaves whole dimensions alone, which a subclass may not know how to slice."""
    for dim, (start, length) in enumerate(zip(offset, size, strict=True)):
        if length != tensor.shape[dim]:
            tensor = tensor.narrow(dim, start, length)
    return tensor


def pieces_of(value: Any, path: str) -> Pieces:
    if isinstance(value, Pieces):
        return value
    if is_dtensor(value):
        return _dtensor_pieces(value, path)
    value = unwrapped(value)
    return Pieces(tuple(value.shape), value, [(value, (0,) * value.ndim)])


def _describe_pieces(value: Pieces, path: str, replicated: bool) -> Array:
    parts = value.parts
    if not parts and value.shape:  # So that a tensor with no elements has a shard too.
        nothing = (0,) * len(value.shape)
        parts = [(unwrapped(value.sample).new_empty(nothing), nothing)]
    boxes = [describe(part, path) for part, _ in parts]
    for box, (_, offset) in zip(boxes, parts, strict=True):
        box.global_shape, box.offset, box.replicated = value.shape, offset, replicated
    if len(boxes) == 1:
        return boxes[0]
    array = describe(unwrapped(value.sample).new_empty(0), path)
    array.global_shape, array.replicated, array.pieces = value.shape, replicated, boxes
    return array


def has_no_data(value: Any) -> bool:
    """Whether it is on the meta device, or a lazy module has yet to give it a shape."""
    return isinstance(value, torch.Tensor) and (
        torch.nn.parameter.is_lazy(value) or local_part(value).is_meta
    )


def describe(value: Any, path: str) -> Array:
    if type(value) not in ORDINARY:
        if isinstance(value, Pieces):
            return _describe_pieces(value, path, False)
        if is_dtensor(value):
            replicated = any(placement.is_replicate() for placement in value.placements)
            array = _describe_pieces(_dtensor_pieces(value, path), path, replicated)
            array.info["dtensor"] = True
            return array
        value = unwrapped(value)
    if has_no_data(value):
        raise unsupported(path, "is a meta or uninitialized tensor", "give it its values first")
    if value.is_nested:
        raise unsupported(path, "is a nested tensor", "store the list that unbind() gives")
    if is_composite(value):
        raise unsupported(path, "is a part of a sparse or quantized tensor")
    dtype, cuda = short_name(value.dtype), value.is_cuda
    memory = value
    if value.is_conj() or value.is_neg():
        memory = value.detach().resolve_conj().resolve_neg()
    elif not cuda and not value.is_cpu:
        memory = value.detach().cpu()
    elif dtype == PACKED_F4 and not value.is_contiguous():
        value = value.detach().view(torch.uint8)
        memory = value.contiguous()
    shape = tuple(memory.shape)
    try:
        storage, address = memory.untyped_storage(), memory.data_ptr()
        has_data = 0 in shape or storage.data_ptr() != 0
    except RuntimeError:
        has_data = False
    if not has_data:
        raise unsupported(
            path,
            f"is a {type(value).__name__} with no memory of its own",
            "give its class __tensor_flatten__ and __tensor_unflatten__",
        )
    return Array(
        "torch",
        {"dtype": dtype, "device": "cuda" if cuda else "cpu"},
        storage,  # The tensor could be given other memory.
        address,
        memory.element_size(),
        shape,
        memory.stride(),
        shape,
        (0,) * len(shape),
        memory.get_device() if cuda else None,
        write_back=None if memory is value else lambda: value.detach().copy_(memory),
    )


Marks = list[tuple[Callable[[torch.Tensor], Any], list[Any]]]


def marks(tensors: list[torch.Tensor]) -> Marks | None:
    """All that `describe` depends on. It goes by property, not by tensor, which is several times
    faster."""
    complex_only = [torch.Tensor.is_conj] if any(map(torch.Tensor.is_complex, tensors)) else []
    try:
        return [(read, list(map(read, tensors))) for read in (*_PROPERTIES, *complex_only)]
    except RuntimeError:  # One is sparse or nested.
        return None


def have_marks(tensors: list[torch.Tensor], known: Marks) -> bool:
    """Of as many tensors. It keeps no value, since that many would start the garbage collector."""
    try:
        return all(all(map(operator.eq, map(read, tensors), values)) for read, values in known)
    except RuntimeError:
        return False


def is_read_in_place(value: torch.Tensor) -> bool:
    copied = value.is_conj() or value.is_neg() or short_name(value.dtype) == PACKED_F4
    return (value.is_cpu or value.is_cuda) and not (copied or value.is_quantized)


def storages(tensors: list[torch.Tensor]) -> list[object]:
    return list(map(torch.Tensor.untyped_storage, tensors))


def dtype_of(info: Info, name: str) -> torch.dtype:
    dtype = getattr(torch, info["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{quote(name)} is {info['dtype']}, which PyTorch {torch.__version__} lacks")
    return dtype


def allocate(info: Info, shape: Shape, device: Any, name: str) -> torch.Tensor:
    """With no device, on the kind that it was saved from."""
    if device is None:
        device = info.get("device", "cpu") if torch.cuda.is_available() else "cpu"
    return torch.empty(shape, dtype=dtype_of(info, name), device=device)


def is_composite(value: Any) -> bool:
    """Whether this rank's part of it is stored as several dense tensors."""
    if type(value) not in ORDINARY:
        if isinstance(value, Pieces):
            return is_composite(value.sample)
        if torch.nn.parameter.is_lazy(value) or value.is_nested:
            return False
        value = unwrapped(local_part(value))
    return value.layout is not torch.strided or value.is_quantized or is_wrapper(value)
