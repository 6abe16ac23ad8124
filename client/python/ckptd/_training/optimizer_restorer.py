"""Restoring optimizers. Their state comes from the checkpoint, so a new one needs no step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Mismatch, explained, quote
from .._leaves import arrays, tensors, wrappers
from .._state.load_plan import Deferred, ready
from .._state.paths import segment
from .._state.restore_plan import RestorePlan
from .._state.stored import Node
from .fsdp1 import Span
from .names import also_unwrapped, by_name
from .optimizer_groups import StoredGroups
from .optimizer_layers import state_dict_of, zero_layer
from .optimizers import POSITION, WHOLE, others_label
from .parameters import ParameterNames


def _place(node: Node, parameter: Any, current: object) -> torch.Tensor | None:
    """The memory for a stored state tensor, if it has to be laid out in a certain way."""
    if node.kind != "torch" or torch.nn.parameter.is_lazy(parameter):
        return None
    dtype = tensors.dtype_of(node.info, node.path)
    # A CUDA graph may hold its address.
    if (
        isinstance(current, torch.Tensor)
        and not current.is_meta
        and tuple(current.shape) == node.shape
    ):
        return current
    if (
        node.key != "step"
        and node.shape == tuple(parameter.shape)
        and not tensors.is_composite(parameter)
    ):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if node.info.get("dtensor") and wrappers.is_dtensor(parameter):
        return torch.distributed.tensor.empty(
            node.shape, dtype=dtype, device_mesh=parameter.device_mesh
        )
    return None


def _load_beside(plan: RestorePlan, node: Node, parameter: Any) -> Deferred:
    if node.layout == "shards" or (node.layout == "subclass" and wrappers.is_dtensor(parameter)):
        return plan.load_shard(node, parameter)
    on_host = node.info.get("device") == "cpu" or parameter.is_meta
    return plan.load(node, "cpu" if on_host else parameter.device)


def _plan_state(plan: RestorePlan, node: Node, parameter: Any, current: Any) -> Deferred:
    if node.entry or node.kind in ("composite", "object", "list", "tuple"):
        return plan.load(node, None)
    items: dict[Any, Deferred] = {}
    for child in node.children.values():
        place = _place(child, parameter, current.get(child.key))
        if place is None:
            items[child.key] = _load_beside(plan, child, parameter)
        else:
            plan.into(arrays.describe(place, child.path), child)
            items[child.key] = ready(place)
    return lambda: {key: item() for key, item in items.items()}


def _plan_flat_state(
    plan: RestorePlan, stored: list[tuple[Span, Node]], parameter: Any
) -> Deferred:
    """The state of several parameters, or of a part of one, for FullyShardedDataParallel."""
    items: dict[Any, Deferred] = {}
    for span, node in stored:
        for child in node.children.values():
            if child.kind == "torch" and child.key != "step" and child.shape == span.shape:
                if child.key not in items:
                    dtype = tensors.dtype_of(child.info, child.path)
                    items[child.key] = ready(
                        torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
                    )
                plan.into(arrays.describe(span.pieces(items[child.key]()), child.path), child)
            else:  # They all have taken the same steps.
                items[child.key] = _load_beside(plan, child, parameter)
    return lambda: {key: item() for key, item in items.items()}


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


def _with_names(
    groups: Any, ours: list[list[str]], path: str
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Another program's groups, and the key in its state of each parameter that it numbers."""
    usual = isinstance(groups, list) and all(
        isinstance(one, dict) and "params" in one for one in groups
    )
    if not usual:
        raise Mismatch(f"{quote(path)} is not as an optimizer's state dict has it")
    keys: dict[str, str] = {}
    if any(isinstance(one, int) for group in groups for one in group["params"]):
        theirs, sizes = [len(group["params"]) for group in groups], list(map(len, ours))
        if theirs != sizes:
            raise Mismatch(
                f"the checkpoint's groups have {theirs} numbered parameters, and the optimizer's "
                f"have {sizes}; make it as the job that saved did"
            )
        for group, names in zip(groups, ours, strict=True):
            keys.update(zip(names, map(str, group["params"]), strict=True))
            group["params"] = names
    return [group | {POSITION: at} for at, group in enumerate(groups)], keys


class OptimizerRestorer:
    def __init__(
        self,
        plan: RestorePlan,
        root: Node | None,
        optimizers: list[Any],
        names: ParameterNames,
        stand_in: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._plan, self._names, self._stand_in = plan, names, stand_in
        parts = root.children if root else {}
        self._state = by_name(parts.get("state"))
        self._others = parts["others"].children if "others" in parts else {}
        groups = plan.peek(parts["param_groups"]) if "param_groups" in parts else {}
        if "others" in parts or not groups:
            groups = list(groups.values()) if groups else []
        else:
            ours = [group for one in optimizers for group in names.by_group(one)]
            groups, keys = _with_names(groups, ours, parts["param_groups"].path)
            numbered = {name: self._state[key] for name, key in keys.items() if key in self._state}
            self._state = numbered if keys else also_unwrapped(self._state)
        self.groups = StoredGroups(plan, groups)

    def plan(self, optimizer: Any) -> Callable[[], None]:
        """Returns what loads the optimizer after the transfer."""
        settings = self.groups.settings_for(optimizer, self._names.by_group(optimizer))
        rest = self._others.get(segment(others_label(optimizer, self._names)))
        if rest and (whole := rest.children.get(WHOLE)):
            state_dict = self._plan.load(whole, None, state_dict_of(optimizer))
            return lambda: _load_state_dict(optimizer, state_dict())
        zero = zero_layer(optimizer)
        target = zero.optim if zero else optimizer
        parameters = [one for group in target.param_groups for one in group["params"]]
        state = {
            at: value
            for at, one in enumerate(parameters)
            if (value := self._plan_parameter(target, one))
        }
        others: Deferred = self._plan.load(rest, None) if rest else dict

        def load() -> None:
            values = {at: value() for at, value in state.items()}
            before, packed, numbers = (
                list(target.param_groups),
                others(),
                iter(range(len(parameters))),
            )
            groups = [
                {**one, "params": [next(numbers) for _ in group["params"]]}
                for one, group in zip(settings, before, strict=True)
            ]
            packed |= {"state": packed.get("state", {}) | values, "param_groups": groups}
            _load_state_dict(target, packed)
            for at, value in values.items():
                _uncast(target.state[parameters[at]], value)
            for old, new in zip(before, target.param_groups, strict=False):
                _keep_tensors(old, new)
            if zero:
                zero._sync_param_groups(target.param_groups, zero.param_groups)

        return load

    def _plan_parameter(self, optimizer: Any, parameter: torch.Tensor) -> Deferred | None:
        if flat := self._names.flat(parameter):
            held = (span for span in flat[0] if span.length and span.name in self._state)
            stored = [(span, self._state[span.name]) for span in held]
            return _plan_flat_state(self._plan, stored, parameter) if stored else None
        node = self._state.get(self._names.of(parameter)[0])
        current = optimizer.state.get(parameter) or {}
        return _plan_state(self._plan, node, self._stand_in(parameter), current) if node else None


def _load_state_dict(optimizer: Any, packed: Any) -> None:
    remedy = "make the optimizer as the job that saved did. The model has been restored"
    with (
        explained(Mismatch, f"{type(optimizer).__name__}.load_state_dict", remedy),
        getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(),
    ):
        optimizer.load_state_dict(packed)
