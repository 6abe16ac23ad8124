"""PyTorch's dense tensors and DTensors, as memory."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Error, quote, unsupported
from .._native.views import Shape
from .memory import PACKED_F4, Array, Info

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


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(value: Any) -> Any:
    """A DTensor's part on this rank, or any other value itself."""
    return value._local_tensor if is_dtensor(value) else value


@functools.lru_cache(maxsize=4096)
def _box(shape: Shape, mesh: Shape, place: Shape, placements: Any) -> tuple[Shape, Shape] | None:
    """The size and offset of a rank's part, or None if that is not one box."""
    size, offset = list(shape), [0] * len(shape)
    dims = [getattr(placement, "dim", None) for placement in placements]
    # FSDP2 over tensor parallelism marks its shards as strided: they are cut last, not first.
    factors = [int(getattr(placement, "split_factor", 0)) for placement in placements]
    plain = [axis for axis, factor in enumerate(factors) if not factor]
    for axis in plain + [axis for axis in reversed(range(len(mesh))) if factors[axis]]:
        dim = dims[axis]
        if dim is None:
            continue
        cut_before = math.prod(mesh[i] for i in range(axis + 1, len(mesh)) if dims[i] == dim)
        if factors[axis] not in (0, cut_before) and mesh[axis] > 1:
            return None
        chunk = -(-size[dim] // mesh[axis])
        start = min(chunk * place[axis], size[dim])
        offset[dim] += start
        size[dim] = min(chunk, size[dim] - start)
    return tuple(size), tuple(offset)


def _describe_dtensor(value: Any, path: str) -> Array:
    mesh, placements, shape = value.device_mesh, value.placements, tuple(value.shape)
    if any(placement.is_partial() for placement in placements):
        raise unsupported(path, "is a DTensor with a Partial placement, not yet reduced")
    local, place = local_part(value), mesh.get_coordinate()
    box: tuple[Shape, Shape] | None
    if place is None:  # This rank is not in the mesh.
        local, box = local.new_empty((0,) * len(shape)), ((0,) * len(shape),) * 2
        if not shape:
            raise unsupported(path, "is a scalar DTensor on a mesh that this rank is not in")
    else:
        box = _box(shape, tuple(mesh.shape), tuple(place), placements)
        if box and 0 in box[0] and local.numel() == 0:
            local = local.new_empty(box[0])
    if not box or tuple(local.shape) != box[0]:
        raise unsupported(path, f"is a DTensor placed as {placements}, whose part is not one box")
    array = describe(local, path)
    array.info["dtensor"] = True
    array.global_shape, array.offset = shape, box[1]
    array.replicated = any(placement.is_replicate() for placement in placements)
    return array


def describe(value: torch.Tensor, path: str) -> Array:
    if type(value) is not torch.Tensor and is_dtensor(value):
        return _describe_dtensor(value, path)
    if value.is_meta or value.is_nested or torch.nn.parameter.is_lazy(value):
        raise unsupported(path, "is a meta, nested or uninitialized tensor")
    if is_composite(value):
        raise unsupported(path, "is a sharded sparse or quantized tensor")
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
        raise unsupported(path, f"is a {type(value).__name__} with no memory of its own")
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


def marks(tensors: list[torch.Tensor]) -> list[list[Any]] | None:
    """All that `describe` depends on. It goes by property, not by tensor, which is several times
    faster."""
    try:
        found = [list(map(read, tensors)) for read in _PROPERTIES]
    except RuntimeError:  # One is sparse or nested.
        return None
    if any(dtype.is_complex for dtype in set(found[0])):
        found.append(list(map(torch.Tensor.is_conj, tensors)))
    return found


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


def is_composite(value: torch.Tensor) -> bool:
    return value.layout is not torch.strided or value.is_quantized
