"""A warm start: loading only the weights, from a pushed model or from a training checkpoint."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from .._errors import InvalidArgument, InvalidType, Mismatch, list_some, quote
from .._group import Group
from .._leaves import arrays, tensors
from .._native.report import Report
from .._state.casts import Casts
from .._state.load_plan import Deferred
from .._state.restore_plan import RestorePlan
from .._state.stored import Node, StoredState
from .layout import find_parts
from .module_restorer import Apply, ModuleRestorer
from .modules import state_dict_of, weight_names
from .names import also_unwrapped, by_name, plain_name

# Narrower floats are quantized, and mean nothing without their scales.
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Selection:
    """`rename` maps the model's prefixes to the stored ones. `skip` has glob patterns."""

    def __init__(
        self, rename: Mapping[str, str] | None = None, skip: Iterable[str] | None = None
    ) -> None:
        self.skip = [skip] if isinstance(skip, str) else list(skip or ())
        if not isinstance(rename, Mapping | None):
            raise InvalidType("rename must be a dict from the model's prefixes to the stored ones")
        self.rename = dict(rename or {})
        if not all(
            isinstance(one, str) for one in (*self.skip, *self.rename, *self.rename.values())
        ):
            raise InvalidType("the prefixes in rename and the patterns in skip must be strings")

    def stored_name(self, name: str) -> str:
        prefix = max((one for one in self.rename if name.startswith(one)), key=len, default=None)
        return name if prefix is None else self.rename[prefix] + name.removeprefix(prefix)

    def skips(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.skip)

    def check_used(self, ours: list[str], theirs: Iterable[str], group: Group) -> None:
        """Collective. A mistyped one would load what was to stay as it is."""
        names = [*ours, *theirs]
        used = [any(name.startswith(prefix) for name in ours) for prefix in self.rename]
        used += [any(fnmatch.fnmatchcase(name, one) for name in names) for one in self.skip]
        given = [f"rename has {quote(one)}" for one in self.rename]
        given += [f"skip has {quote(one)}" for one in self.skip]
        for what, matches in zip(given, group.any_of(used), strict=True):
            if not matches:
                raise InvalidArgument(
                    f"{what}, which matches no name; the model has {list_some(ours)}"
                )


def weights_folder(stored: StoredState) -> Node:
    """Of a pushed model, only the tensors of one folder count. Other files are not weights, and
    other folders hold other models."""
    folder = stored.root
    if not stored.pushed and (model := find_parts(folder).model):
        return model
    if all(child.kind != "torch" for child in folder.children.values()):
        folder = folder.children.get("model", folder)
    if not stored.pushed:
        return folder
    weights = {part: child for part, child in folder.children.items() if child.kind == "torch"}
    return dataclasses.replace(folder, children=weights)


def _identity(value: Any) -> Hashable:
    """Equal for tied weights, also if they are two parameters with the same memory."""
    ordinary = type(value) in tensors.ORDINARY and not tensors.is_composite(value)
    if ordinary and value.data_ptr():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)


def _needs_cast(target: Any, node: Node) -> bool:
    if node.kind != "torch" or not arrays.is_array(target) or target.dtype not in _FLOATS:
        return False
    dtype = tensors.dtype_of(node.info, node.path)
    return dtype in _FLOATS and dtype != target.dtype and tuple(target.shape) == node.shape


class _WarmStart:
    def __init__(self, stored: StoredState, folder: Node, selection: Selection) -> None:
        self.plan = RestorePlan(stored, folder)
        self.casts = Casts(self.plan, stored)
        self.modules = ModuleRestorer(self.plan, self._fill)
        self.skipped: list[str] = []
        self.nodes = also_unwrapped(by_name(folder))
        self._selection = selection
        self._to_cast: dict[Hashable, list[Node]] = {}

    def plan_model(self, model: Module) -> Apply:
        selection = self._selection
        entries = {plain_name(model, key): value for key, value in state_dict_of(model).items()}
        # Also under the names of entries that the model has only once it is loaded.
        chosen = {name: node for name, node in self.nodes.items() if not selection.rename}
        for name in entries:
            if node := self.nodes.get(selection.stored_name(name)):
                chosen[name] = node
        for name, node in (self.nodes | chosen).items():
            if selection.skips(name):
                for unit in node.units():
                    self.plan.claim(unit)
        chosen = {name: node for name, node in chosen.items() if not selection.skips(name)}
        found = {_identity(value) for name, value in entries.items() if name in chosen}

        def missing(name: str, value: Any) -> None:
            if (
                _identity(entries[name]) in found
            ):  # A safetensors file has a tied weight under one name.
                return
            if selection.skips(name):
                self.skipped.append(name)
            else:
                self.plan.missing(value, selection.stored_name(name))

        return self.modules.plan(model, "model", chosen, missing)

    def _fill(self, target: Any, node: Node) -> Deferred | None:
        if not _needs_cast(target, node):
            return self.plan.fill(target, node, node.path)
        # Tied names go to one buffer, so that the library sees whether they differ.
        if tied := self._to_cast.get(_identity(target)):
            self.plan.claim(node)
            tied.append(node)
        else:
            self.casts.add(target, self._to_cast.setdefault(_identity(target), [node]))
        return None


def load_weights(
    models: list[Module], stored: StoredState, group: Group, strict: bool, selection: Selection
) -> tuple[Report, list[str], list[str]]:
    """Collective. Names, shapes and dtypes are checked on all ranks before any writes.

    Also returns the names that were skipped, and the buffers that are still on the meta device.
    """
    folder = weights_folder(stored)
    start = _WarmStart(stored, folder, selection)
    with group.together():
        ours = [plain_name(model, key) for model in models for key in state_dict_of(model)]
        wanted = [
            selection.stored_name(one) for one in weight_names(models) if not selection.skips(one)
        ]
    selection.check_used(ours, start.nodes, group)
    if not group.any_of([not start.nodes.keys().isdisjoint(wanted)])[0]:
        theirs = [node.path for node in (folder.children or stored.root.children).values()]
        raise Mismatch(
            f"the {'pushed model' if stored.pushed else 'checkpoint'} has none of the weights: it "
            f"has {list_some(theirs)}, and model= has {list_some(wanted) or 'no parameters'}; if "
            "their prefixes differ, pass rename= with weights="
        )
    with group.together():
        start.plan.open_pickles()
        steps = [start.plan_model(model) for model in models]
    report = start.plan.carry_out(group, strict, "; name such weights in skip=, with weights=")
    with group.together():
        report = start.casts.carry_out(report)
        for step in steps:
            step()
    others = [
        unit.path
        for unit in (stored.root.units() if stored.pushed else ())
        if unit.kind == "torch" and folder.children.get(unit.path.rpartition("/")[2]) is not unit
    ]
    report = dataclasses.replace(report, unread=report.unread + others)
    return report, start.skipped, start.modules.left_on_meta
