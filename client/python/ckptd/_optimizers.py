"""Optimizer state by parameter name, so that it fits any wrapping and sharding of the model.

state/PARAMETER/KEY        such as state/wte.weight/exp_avg
param_groups/LABEL/KEY     a group's settings, and under "params" its parameters' names
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from . import _abi, _arrays, _tensors
from ._errors import InvalidArgument, Mismatch, list_some, quote
from ._flatten import Flagged
from ._paths import join, segment
from ._restore import Later, Plan, ready
from ._stored import Node, Stored

Names = Mapping[int, str]  # By the id of the parameter.


def _groups(optimizer: Optimizer, names: Names) -> list[list[tuple[str, torch.Tensor]]]:
    try:
        return [[(names[id(p)], p) for p in group["params"]] for group in optimizer.param_groups]
    except KeyError:
        raise InvalidArgument(
            "the optimizer has a parameter that no model has; give model= every module that it "
            "trains, and make the optimizer after sharding them"
        ) from None


def _label(members: list[str]) -> str:
    """Differs between the stages of a pipeline."""
    return f"{members[0]}+{len(members) - 1}"


def state_of(optimizers: Sequence[Optimizer], names: Names) -> dict[str, Any]:
    state: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    seen: set[str] = set()
    for optimizer in optimizers:
        packed = optimizer.state_dict()
        for group, members in zip(packed["param_groups"], _groups(optimizer, names), strict=True):
            own = [name for name, _ in members]
            if twice := seen.intersection(own):
                raise InvalidArgument(f"several optimizers train {list_some(sorted(twice))}")
            seen.update(own)
            for index, name in zip(group["params"], own, strict=True):
                if index in packed["state"]:
                    state[name] = packed["state"][index]
            if own:
                settings = {key: value for key, value in group.items() if key != "param_names"}
                groups[_label(own)] = Flagged({**settings, "params": own}, _abi.COPY)
    return {"state": state, "param_groups": groups}


def _place(node: Node, key: object, parameter: Any, current: object) -> torch.Tensor | None:
    """The memory for a stored state tensor, if it has to be laid out in a certain way."""
    if node.kind != "torch":
        return None
    dtype = _tensors.dtype_of(node.info, node.path)
    if isinstance(current, torch.Tensor):  # A CUDA graph may hold its address.
        return current
    if key != "step" and node.shape == tuple(parameter.shape):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if node.info.get("dtensor") and _tensors.is_dtensor(parameter):
        return torch.distributed.tensor.empty(
            node.shape, dtype=dtype, device_mesh=parameter.device_mesh
        )
    return None


def _plan_state(plan: Plan, node: Node, parameter: Any, current: dict[Any, Any]) -> Later:
    items: dict[Any, Later] = {}
    for child in node.children.values():
        place = _place(child, child.key, parameter, current.get(child.key))
        if place is None:
            on_host = child.info.get("device") == "cpu"
            items[child.key] = plan.load(child, "cpu" if on_host else parameter.device)
        else:
            plan.into(_arrays.describe(place, child.path), child)
            items[child.key] = ready(place)
    return plan.load(node, None) if node.entry else lambda: {k: v() for k, v in items.items()}


def _undo_casts(loaded: dict[Any, Any], stored: dict[Any, Any]) -> None:
    """load_state_dict casts state to its parameter's dtype, which would round a master copy."""
    for key, value in stored.items():
        if (
            torch.is_tensor(value)
            and torch.is_tensor(loaded.get(key))
            and loaded[key].dtype != value.dtype
        ):
            loaded[key] = value


class Restorer:
    """Builds the state from the checkpoint, so that a new optimizer needs no step first."""

    def __init__(self, plan: Plan, stored: Stored) -> None:
        self._plan = plan
        root = stored.root.children.get("optimizer")
        parts = root.children if root else {}
        self._state = parts["state"].children if "state" in parts else {}
        self._settings: dict[str, dict[str, Any]] = {}  # By parameter.
        if groups := parts.get("param_groups"):
            for group in plan.peek(groups).values():
                self._settings.update(dict.fromkeys(group["params"], group))

    def plan(self, optimizer: Optimizer, names: Names) -> Callable[[], None]:
        """Returns what loads the optimizer after the transfer."""
        state: dict[int, tuple[torch.Tensor, Later]] = {}
        groups = []
        count = 0
        for group, members in zip(optimizer.param_groups, _groups(optimizer, names), strict=True):
            indices = list(range(count, count + len(members)))
            count += len(members)
            groups.append({**self._settings_of(group, members), "params": indices})
            for index, (name, parameter) in zip(indices, members, strict=True):
                if node := self._state.get(segment(name)):
                    current = optimizer.state.get(parameter, {})
                    state[index] = parameter, _plan_state(self._plan, node, parameter, current)

        def load() -> None:
            values = {index: value() for index, (_, value) in state.items()}
            optimizer.load_state_dict({"state": values, "param_groups": groups})
            for index, (parameter, _) in state.items():
                if isinstance(values[index], dict):
                    _undo_casts(optimizer.state[parameter], values[index])

        return load

    def _settings_of(self, group: dict[str, Any], members: list[tuple[str, Any]]) -> dict[str, Any]:
        known = []
        for name, _ in members:
            if name in self._settings:
                known.append(name)
            else:
                self._plan.missing(None, join("optimizer/param_groups", segment(name)))
        if not known:
            return group
        first = self._settings[known[0]]
        for name in known:
            other = self._settings[name]
            if other is not first and repr({**other, "params": 0}) != repr({**first, "params": 0}):
                raise Mismatch(
                    f"{quote(known[0])} and {quote(name)} are in one parameter group, and were "
                    "saved with different settings"
                )
        return {**first, **{key: group[key] for key in group.keys() & {"param_names"}}}
