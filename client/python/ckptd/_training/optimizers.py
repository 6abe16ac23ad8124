"""Optimizer state by parameter name, so that it fits any wrapping and sharding of the model.

state/PARAMETER/KEY        such as state/wte.weight/exp_avg
param_groups/LABEL/KEY     a group's settings, and under "params" its parameters' names
others/LABEL               whatever else an optimizer has, by the label of its first group
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import InvalidArgument, Mismatch, list_some, quote
from .._group import Group
from .._leaves import arrays, tensors
from .._native import abi
from .._state.markers import Flagged
from .._state.paths import join, segment
from .._state.restore_plan import Deferred, RestorePlan, ready
from .._state.stored import Node, StoredState

Names = Mapping[int, str]  # By the id of the parameter.

# Among a group's stored settings.
_CLASS = "optimizer_class"
_POSITION = "optimizer_group"  # Its index in the optimizer. A checkpoint need not have it.


def _layers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and then those that it wraps."""
    layers = [optimizer]
    while inner := [
        one for one in vars(layers[-1]).values() if isinstance(one, Optimizer) and one not in layers
    ]:
        layers.append(inner[0])
    return layers


def _class_names(optimizer: Optimizer) -> set[str]:
    """The classes whose state it can go on from. AdamW derives from Adam, and is not one."""
    names = set()
    for layer in _layers(optimizer):
        for kind in type(layer).__mro__:
            names.add(kind.__name__)
            if kind.__module__.startswith("torch.optim."):
                break
    return names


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


def _others_label(optimizer: Optimizer, names: Names) -> str:
    groups = (members for members in _groups(optimizer, names) if members)
    return next((_label([name for name, _ in members]) for members in groups), "")


def _others(packed: dict[str, Any]) -> dict[str, Any]:
    """What a state dict has besides its parameters' state and its groups."""
    indices = {index for group in packed["param_groups"] for index in group["params"]}
    others = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    if state := {key: value for key, value in packed["state"].items() if key not in indices}:
        others["state"] = state
    return others


def check_parameters(optimizers: Sequence[Optimizer], names: Names) -> None:
    for optimizer in optimizers:
        _groups(optimizer, names)


def state_of(optimizers: Sequence[Optimizer], names: Names) -> dict[str, Any]:
    state: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    others: dict[str, Any] = {}
    seen: set[str] = set()
    for optimizer in optimizers:
        packed = optimizer.state_dict()
        if rest := _others(packed):
            others[_others_label(optimizer, names)] = Flagged(rest, abi.VIEW_COPY)
        pairs = zip(packed["param_groups"], _groups(optimizer, names), strict=True)
        for position, (group, members) in enumerate(pairs):
            own = [name for name, _ in members]
            if twice := seen.intersection(own):
                raise InvalidArgument(f"several optimizers train {list_some(sorted(twice))}")
            seen.update(own)
            for index, name in zip(group["params"], own, strict=True):
                if index in packed["state"]:
                    state[name] = packed["state"][index]
            if own:
                settings = {key: value for key, value in group.items() if key != "param_names"}
                settings |= {"params": own, _CLASS: type(_layers(optimizer)[-1]).__name__}
                settings[_POSITION] = Flagged(position, abi.VIEW_MAY_DIFFER)
                groups[_label(own)] = Flagged(settings, abi.VIEW_COPY)
    return {"state": state, "param_groups": groups, "others": others}


def _place(node: Node, key: object, parameter: Any, current: object) -> torch.Tensor | None:
    """The memory for a stored state tensor, if it has to be laid out in a certain way."""
    if node.kind != "torch":
        return None
    dtype = tensors.dtype_of(node.info, node.path)
    if isinstance(current, torch.Tensor):  # A CUDA graph may hold its address.
        return current
    if key != "step" and node.shape == tuple(parameter.shape):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if node.info.get("dtensor") and tensors.is_dtensor(parameter):
        return torch.distributed.tensor.empty(
            node.shape, dtype=dtype, device_mesh=parameter.device_mesh
        )
    return None


def _plan_state(plan: RestorePlan, node: Node, parameter: Any, current: dict[Any, Any]) -> Deferred:
    items: dict[Any, Deferred] = {}
    for child in node.children.values():
        place = _place(child, child.key, parameter, current.get(child.key))
        if place is None:
            on_host = child.info.get("device") == "cpu"
            items[child.key] = plan.load(child, "cpu" if on_host else parameter.device)
        else:
            plan.into(arrays.describe(place, child.path), child)
            items[child.key] = ready(place)
    return plan.load(node, None) if node.entry else lambda: {k: v() for k, v in items.items()}


def _uncast(loaded: Any, stored: Any) -> Any:
    """load_state_dict casts state to its parameter's dtype, which would round a master copy."""
    if isinstance(loaded, dict) and isinstance(stored, dict):
        loaded.update({key: _uncast(loaded[key], stored[key]) for key in loaded.keys() & stored})
    elif (
        type(loaded) in (list, tuple)
        and type(stored) is type(loaded)
        and len(stored) == len(loaded)
    ):
        return type(loaded)(map(_uncast, loaded, stored))
    elif torch.is_tensor(loaded) and torch.is_tensor(stored) and loaded.dtype != stored.dtype:
        return stored
    return loaded


def _keep_tensors(current: dict[str, Any], loaded: dict[str, Any]) -> None:
    """A CUDA graph may hold the address of a setting, such as a learning rate."""
    for key, old in current.items():
        new = loaded.get(key)
        if (
            torch.is_tensor(old)
            and torch.is_tensor(new)
            and (old.dtype, old.shape) == (new.dtype, new.shape)
        ):
            loaded[key] = old.detach().copy_(new) if old.requires_grad else old.copy_(new)


def _comparable(settings: dict[str, Any]) -> str:
    return repr({**settings, "params": 0, "param_names": 0, _POSITION: 0})


def _regrouped(one: str, other: str, how: str) -> Mismatch:
    return Mismatch(
        f"the optimizer's groups are not as they were saved: {quote(one)} and {quote(other)} "
        f"{how}; resume with the saved groups, or with no optimizer and strict=False"
    )


class OptimizerRestorer:
    """Builds the state from the checkpoint, so that a new optimizer needs no step first."""

    def __init__(self, plan: RestorePlan, stored: StoredState) -> None:
        self._plan = plan
        root = stored.root.children.get("optimizer")
        parts = root.children if root else {}
        self._state = parts["state"].children if "state" in parts else {}
        self._others = parts["others"].children if "others" in parts else {}
        self._settings: dict[str, dict[str, Any]] = {}  # By parameter.
        self._trained: set[str] = set()
        # By the id of a stored group: a parameter of it, and that one's optimizer and group now.
        self._takers: dict[int, tuple[str, Optimizer, dict[str, Any]]] = {}
        if groups := parts.get("param_groups"):
            for group in plan.peek(groups).values():
                self._settings.update(dict.fromkeys(group["params"], group))

    def plan(self, optimizer: Optimizer, names: Names) -> Callable[[], None]:
        """Returns what loads the optimizer after the transfer."""
        self._check_groups(optimizer, names)
        state: dict[int, tuple[torch.Tensor, Deferred]] = {}
        groups = []
        count = 0
        for group, members in zip(optimizer.param_groups, _groups(optimizer, names), strict=True):
            indices = list(range(count, count + len(members)))
            count += len(members)
            groups.append({**self._settings_of(optimizer, group, members), "params": indices})
            for index, (name, parameter) in zip(indices, members, strict=True):
                if node := self._state.get(segment(name)):
                    current = optimizer.state.get(parameter, {})
                    state[index] = parameter, _plan_state(self._plan, node, parameter, current)
        rest = self._others.get(segment(_others_label(optimizer, names)))
        others: Deferred = self._plan.load(rest, None) if rest else dict

        def load() -> None:
            values = {index: value() for index, (_, value) in state.items()}
            before, packed = list(optimizer.param_groups), others()
            packed |= {"state": packed.get("state", {}) | values, "param_groups": groups}
            with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
                optimizer.load_state_dict(packed)
            for index, (parameter, _) in state.items():
                _uncast(optimizer.state[parameter], values[index])
            for old, new in zip(before, optimizer.param_groups, strict=False):
                _keep_tensors(old, new)

        return load

    def note_untrained(self, group: Group) -> None:
        """Collective. Tells the plan of saved parameters that no rank's optimizer has now."""
        trained = group.any_of([name in self._trained for name in self._settings])
        for name, by_any in zip(self._settings, trained, strict=True):
            if not by_any:
                self._plan.unused(join("optimizer/param_groups", segment(name)))

    def _check_groups(self, optimizer: Optimizer, names: Names) -> None:
        """A pipeline that is cut anew splits and joins groups too, but only across optimizers."""
        earlier: tuple[int, str] | None = None  # Of the last group: its stored position, a name.
        for group, members in zip(optimizer.param_groups, _groups(optimizer, names), strict=True):
            known = [name for name, _ in members if name in self._settings]
            self._trained.update(known)
            sources = {id(self._settings[name]): name for name in reversed(known)}
            for source, name in sources.items():
                other, its_optimizer, its_group = self._takers.setdefault(
                    source, (name, optimizer, group)
                )
                if its_group is not group and (
                    its_optimizer is optimizer or _comparable(its_group) != _comparable(group)
                ):
                    raise _regrouped(other, name, "were in one group, and are now in two")
                ours, first = self._settings[name], self._settings[known[0]]
                if ours.get(_POSITION) != first.get(_POSITION) or (
                    _comparable(ours) != _comparable(first)
                ):
                    raise _regrouped(known[0], name, "were in two groups, and are now in one")
            if known and (position := self._settings[known[0]].get(_POSITION)) is not None:
                if earlier and position < earlier[0]:  # A scheduler knows groups by their order.
                    raise _regrouped(earlier[1], known[0], "are in groups that have changed places")
                earlier = position, known[0]

    def _settings_of(
        self, optimizer: Optimizer, group: dict[str, Any], members: list[tuple[str, Any]]
    ) -> dict[str, Any]:
        known = []
        for name, _ in members:
            if name in self._settings:
                known.append(name)
            else:
                self._plan.missing(None, join("optimizer/param_groups", segment(name)))
        if not known:
            return group
        first = self._settings[known[0]]
        settings = {**first, **{key: group[key] for key in group.keys() & {"param_names"}}}
        settings.pop(_POSITION, None)
        stored = settings.pop(_CLASS, None)
        if stored not in _class_names(optimizer):
            ours = type(_layers(optimizer)[-1]).__name__
            lacking = list_some(sorted(optimizer.defaults.keys() - settings.keys()))
            why = f"which lacks {ours}'s {lacking}" if lacking else f"and is now by {ours}"
            raise Mismatch(f"{quote(known[0])} was trained by {stored}, {why}")
        return settings
