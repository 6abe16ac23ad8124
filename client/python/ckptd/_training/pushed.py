"""Loading the weights of a model that `ckpt push` stored, to start a run from."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Module

from .._errors import Mismatch, list_some, quote
from .._group import Group
from .._leaves import tensors
from .._native.report import Report
from .._state.restore_plan import RestorePlan
from .._state.stored import Node, StoredState
from .modules import WRAPPERS, plain_name, weight_names

# Narrower floats are quantized, and mean nothing without their scales.
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Tensors that need a cast pass through this much host memory at a time, or one tensor's size.
_BATCH_BYTES = 256 << 20

_Cast = tuple[torch.Tensor, list[Node]]  # A tied weight may be stored under several names.


def _weights_folder(stored: StoredState) -> Node:
    """Only the tensors of one folder count. Other files are not weights, and other folders hold
    other models."""
    folder = stored.root
    if all(child.kind != "torch" for child in folder.children.values()):
        folder = folder.children.get("model", folder)
    weights = {part: child for part, child in folder.children.items() if child.kind == "torch"}
    return dataclasses.replace(folder, children=weights)


def _by_name(folder: Node) -> dict[str, Node]:
    """Also under the names that they would have if the saved model had not been wrapped."""
    exact = {str(node.key): node for node in folder.children.values()}
    bare = {
        ".".join(part for part in name.split(".") if part not in WRAPPERS): node
        for name, node in exact.items()
    }
    if all(name.startswith("module.") for name in bare):
        bare = {name.removeprefix("module."): node for name, node in bare.items()} | bare
    return bare | exact


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensors.local_part(tensor)
    return local.detach()


def _identity(value: Any) -> Hashable:
    """Equal for tied weights, also if they are two parameters with the same memory."""
    ordinary = type(value) in tensors.ORDINARY and not tensors.is_composite(value)
    if ordinary and value.data_ptr():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)


def _needs_cast(target: Any, node: Node) -> bool:
    if not isinstance(target, torch.Tensor) or target.dtype not in _FLOATS:
        return False
    dtype = tensors.dtype_of(node.info, node.path)
    return dtype in _FLOATS and dtype != target.dtype and tuple(target.shape) == node.shape


def _plan_model(
    plan: RestorePlan, model: Module, nodes: dict[str, Node]
) -> tuple[Any, list[_Cast]]:
    """Returns the state dict that will hold the weights, and what is still to be cast into it."""
    state = model.state_dict(keep_vars=True)
    tied: dict[Hashable, list[str]] = {}
    for name, value in state.items():
        tied.setdefault(_identity(value), []).append(name)
    casts = []
    for names in tied.values():
        plain = [plain_name(model, name) for name in names]
        target, found = state[names[0]], [nodes[name] for name in plain if name in nodes]
        if not found:  # A safetensors file has a tied weight under only one of its names.
            for name in plain:
                plan.missing(target, name)
        elif all(_needs_cast(target, node) for node in found):
            tensors.describe(target, found[0].path)  # It refuses what cannot be written.
            casts.append((target, found))
            for node in found:
                plan.claim(node)
        else:
            for node in found:
                plan.fill(target, node, node.path)
    return state, casts


def _cast_batch(stored: StoredState, casts: list[_Cast]) -> Report:
    plan, arrived = RestorePlan(stored, stored.root), []
    for target, nodes in casts:
        box = tensors.describe(target, nodes[0].path)
        buffer = tensors.allocate(nodes[0].info, box.shape, "cpu", nodes[0].path)
        array = tensors.describe(buffer, nodes[0].path)
        array.global_shape, array.offset = box.global_shape, box.offset
        for node in nodes:
            plan.into(array, node)
        arrived.append((_local(target), buffer, nodes[0]))
    report = plan.transfer()
    for target, buffer, node in arrived:
        cast = buffer.to(target.dtype)
        narrower = torch.finfo(cast.dtype).max < torch.finfo(buffer.dtype).max
        if narrower and not torch.equal(cast.isinf(), buffer.isinf()):
            raise Mismatch(
                f"{quote(node.path)} has values that are too large for {cast.dtype}; give the "
                "model a wider dtype. Its weights are partly overwritten"
            )
        if cast.numel():
            target.copy_(cast)
    return report


def _batches(casts: list[_Cast]) -> list[list[_Cast]]:
    batches: list[list[_Cast]] = []
    room = 0
    for target, nodes in casts:
        size = _local(target).numel() * tensors.dtype_of(nodes[0].info, nodes[0].path).itemsize
        if not batches or size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append((target, nodes))
        room -= size
    return batches


def load_weights(models: list[Module], stored: StoredState, group: Group, strict: bool) -> Report:
    """Collective. Names, shapes and dtypes are checked on all ranks before any writes."""
    folder = _weights_folder(stored)
    nodes, wanted = _by_name(folder), weight_names(models)
    if not group.any_of([not nodes.keys().isdisjoint(wanted)])[0]:
        theirs = [node.path for node in (folder.children or stored.root.children).values()]
        raise Mismatch(
            f"the pushed model has none of the weights: it has {list_some(theirs)}, and model= has "
            f"{list_some(wanted) or 'no parameters'}"
        )
    plan = RestorePlan(stored, folder)
    with group.together():
        planned = [_plan_model(plan, model, nodes) for model in models]
    report = plan.carry_out(group, strict)
    with group.together():
        for batch in _batches([cast for _, casts in planned for cast in casts]):
            part = _cast_batch(stored, batch)
            summed = ("bytes", "bytes_sent", "bytes_staged", "seconds")
            report = dataclasses.replace(
                part,
                missing=report.missing,
                unread=report.unread,
                **{name: getattr(report, name) + getattr(part, name) for name in summed},
            )
        for model, (state, _) in zip(models, planned, strict=True):
            model.load_state_dict(state)  # For hooks, and for entries that were only copies.
    others = [
        unit.path
        for unit in stored.root.units()
        if unit.kind == "torch" and folder.children.get(unit.path.rpartition("/")[2]) is not unit
    ]
    return dataclasses.replace(report, unread=report.unread + others)
