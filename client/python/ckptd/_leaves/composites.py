"""Sparse, quantized and MKL-DNN tensors, each of which is stored as several dense tensors."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import unsupported
from .memory import Info
from .tensors import short_name

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def composite_info(value: torch.Tensor) -> Info:
    layout = "quantized" if value.is_quantized else short_name(value.layout)
    return {"layout": layout, "dtype": short_name(value.dtype), "shape": list(value.shape)}


def decompose(value: Any, path: str) -> dict[str, Any]:
    """The dense tensors and plain values that a sparse or quantized tensor is made of."""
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


def compose(info: Info, parts: dict[str, Any]) -> torch.Tensor:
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
