"""FullyShardedDataParallel, which joins parameters into flat ones and cuts those anywhere.

Its own state dicts gather from all ranks, and a save uses no collectives. So each rank's elements
are described where they are, as boxes of the original parameters.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .._errors import InvalidArgument
from .._leaves.memory import Pieces
from .._leaves.shards import boxes_of_range
from .._native.views import Shape
from .names import dotted, plain_name


class Span(NamedTuple):
    """The elements of a parameter that lie in a flat tensor of this rank."""

    name: str
    shape: Shape
    order: Shape  # Its dimensions, from the longest stride to the shortest.
    start: int  # In the parameter.
    length: int
    at: int  # In the flat tensor.

    def pieces(self, flat: torch.Tensor) -> Pieces:
        flat, at, parts = _flattened(flat.detach()), self.at, []
        back = [self.order.index(dim) for dim in range(len(self.order))]
        laid_out = tuple(self.shape[dim] for dim in self.order)
        for size, offset in boxes_of_range(laid_out, self.start, self.start + self.length):
            part = flat[at : at + math.prod(size)].view(size).permute(back)
            parts.append((part, tuple(offset[dim] for dim in back)))
            at += part.numel()
        return Pieces(self.shape, flat, parts)


def _flattened(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its memory."""
    return tensor if tensor.ndim == 1 else tensor.as_strided((tensor.numel(),), (1,))


def _units(model: Module) -> list[Any]:
    module = sys.modules.get("torch.distributed.fsdp")
    kind = getattr(module, "FullyShardedDataParallel", ())
    return [one for one in model.modules() if isinstance(one, kind)] if kind else []


def _handles(model: Module) -> list[Any]:
    return [unit._handle for unit in _units(model) if unit._handle]


def is_used(model: Module) -> bool:
    return bool(_units(model))


def reshard(model: Module) -> None:
    """A forward pass with no backward pass leaves gathered copies, which the next would use."""
    for unit in _units(model):
        from torch.distributed.fsdp._runtime_utils import _reshard

        if (handle := unit._handle) and unit._is_root is not None:
            _reshard(unit, handle, handle.uses_sharded_strategy)


def _flat_parameters(model: Module) -> Iterator[tuple[Any, list[Span], dict[str, str]]]:
    """Each with its spans, and by name the tied parameters that stand for those."""
    prefixes = {id(module): name for name, module in model.named_modules()}

    def name_of(module: Module, name: str) -> str:
        return plain_name(model, dotted(prefixes[id(module)], name))

    for flat in (handle.flat_param for handle in _handles(model)):
        if any(flat._param_extensions):
            raise InvalidArgument(
                "FullyShardedDataParallel over tensor parallelism cannot be saved; use fully_shard"
            )
        spans = []
        described = zip(
            flat._param_infos, flat._shapes, flat._strides, flat._shard_param_infos, strict=True
        )
        for info, shape, strides, shard in described:
            order = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
            place = shard.intra_param_start_idx, shard.numel_in_shard, shard.offset_in_shard
            name = name_of(info.module, info.param_name)
            spans.append(Span(name, tuple(shape), order, *(place if shard.in_shard else (0, 0, 0))))
        tied = {
            name_of(one.module, one.param_name): name_of(one.prim_module, one.prim_param_name)
            for one in flat._shared_param_infos
        }
        yield flat, spans, tied


def entries(model: Module) -> dict[str, Any]:
    """As a state dict, with plain names."""
    state: dict[str, Any] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own: dict[str, Any] = {}
        module._save_to_state_dict(own, "", keep_vars=True)
        own.pop("_flat_param", None)
        state |= {plain_name(model, dotted(prefix, name)): value for name, value in own.items()}
    for flat, spans, tied in _flat_parameters(model):
        # The first forward pass sets this, and from then on the parameter may be a gathered copy.
        shard = getattr(flat, "_local_shard", flat)
        state |= {span.name: span.pieces(shard) for span in spans}
        state |= {name: state[original] for name, original in tied.items()}
    return state


def spans_of_parameters(model: Module) -> dict[int, tuple[list[Span], Shape]]:
    """By the id of what an optimizer may have: its spans, and its shape while it is sharded."""
    found: dict[int, tuple[list[Span], Shape]] = {}
    sharded = {id(one.flat_param) for one in _handles(model) if one.uses_sharded_strategy}
    for flat, spans, _ in _flat_parameters(model):
        found[id(flat)] = spans, tuple(flat._sharded_size)
        for parameter, span in zip(flat._params or (), spans, strict=False):
            shape = (span.length,) if id(flat) in sharded else span.shape
            found[id(parameter)] = [span._replace(at=0)], shape
    return found
