"""Tensors that are stored as several dense ones: sparse, quantized and MKL-DNN tensors, and
subclasses such as torchao's.

Such a tensor cannot be cut into other boxes. So if it is sharded, each shard is stored by itself.
"""

from __future__ import annotations

from typing import Any

import torch

from .._errors import unsupported
from .._native.views import Shape
from . import objects
from .memory import Info, Pieces
from .tensors import pieces_of, short_name
from .values import decode, encode
from .wrappers import is_dtensor, is_wrapper, unwrapped

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def shard_key(offset: Shape) -> str:
    return ",".join(map(str, offset))


def shard_offset(key: object) -> Shape:
    return tuple(int(number) for number in str(key).split(",") if number)


def is_sharded(value: object) -> bool:
    return isinstance(value, Pieces) or is_dtensor(value)


def composite_info(value: Any, path: str) -> Info:
    info = {"layout": "shards", "dtype": short_name(value.dtype), "shape": list(value.shape)}
    if is_sharded(value):
        return info
    value = unwrapped(value)
    if not is_wrapper(value):
        return info | {"layout": "quantized" if value.is_quantized else short_name(value.layout)}
    if not objects.can_be_found(type(value)):
        raise unsupported(
            path, f"is a {type(value).__qualname__}", "define that class at the top of a module"
        )
    return info | {
        "layout": "subclass",
        "class": objects.class_name(type(value)),
        "context": encode(value.__tensor_flatten__()[1], path),
        "strides": list(value.stride()),
    }


def decompose(value: Any, path: str) -> dict[str, Any]:
    """The tensors and plain values that it is made of. A subclass's are its own memory."""
    if is_sharded(value):
        return {shard_key(offset): part for part, offset in pieces_of(value, path).parts}
    value = unwrapped(value)
    if is_wrapper(value):
        return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    value = value.detach()
    if value.layout is torch.sparse_coo:
        value = value.coalesce()
        return {"indices": value.indices(), "values": value.values()}
    if value.layout in _COMPRESSED:
        outer, inner = (getattr(value, getter)() for getter in _COMPRESSED[value.layout])
        return {"compressed": outer, "plain": inner, "values": value.values()}
    if value.is_mkldnn:
        return {"values": value.to_dense()}
    if not value.is_quantized or short_name(value.dtype) not in ("qint8", "quint8", "qint32"):
        raise unsupported(path, f"is a {value.dtype} tensor of layout {value.layout}")
    if value.qscheme() == torch.per_tensor_affine:
        return {"values": value.int_repr(), "scale": value.q_scale(), "zero": value.q_zero_point()}
    return {
        "values": value.int_repr(),
        "scale": value.q_per_channel_scales(),
        "zero": value.q_per_channel_zero_points(),
        "axis": value.q_per_channel_axis(),
    }


def subclass_of(info: Info) -> Any:
    return objects.find_class(
        info["class"],
        lambda kind: issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__"),
    )


def as_shard_of(whole: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is placed as `whole` is."""
    made: torch.Tensor = torch.distributed.tensor.DTensor.from_local(
        local, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
    ).to(local.device)
    return made


def compose(info: Info, parts: dict[str, Any]) -> Any:
    """Of shards, only a single one can be made whole. Several stay a dict, by their offsets."""
    if info["layout"] == "shards":
        return next(iter(parts.values())) if len(parts) == 1 else parts
    if info["layout"] == "subclass":
        size, strides = torch.Size(info["shape"]), tuple(info["strides"])
        return subclass_of(info).__tensor_unflatten__(parts, decode(info["context"]), size, strides)
    values, shape = parts["values"], info["shape"]
    if "indices" in parts:
        return torch.sparse_coo_tensor(
            parts["indices"], values, shape, check_invariants=True, is_coalesced=True
        )
    if "compressed" in parts:
        layout = getattr(torch, info["layout"])
        return torch.sparse_compressed_tensor(
            parts["compressed"], parts["plain"], values, shape, layout=layout, check_invariants=True
        )
    if "axis" in parts:
        return torch._make_per_channel_quantized_tensor(
            values, parts["scale"], parts["zero"], parts["axis"]
        )
    if "scale" in parts:
        return torch._make_per_tensor_quantized_tensor(values, parts["scale"], parts["zero"])
    converted: torch.Tensor = values.cpu().to_mkldnn()
    return converted
