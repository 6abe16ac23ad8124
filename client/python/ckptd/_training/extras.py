"""The Checkpointer's `extra`: objects with state dicts, generators, tensors and plain values."""

from __future__ import annotations

import functools
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.nn import Module

from .._errors import Mismatch, quote
from .._leaves import arrays
from .._state.markers import PerRank
from .._state.paths import join, segment
from .._state.restore_plan import Deferred, RestorePlan
from .._state.stored import MAPPINGS, SEQUENCES, Node
from .modules import Apply, module_state, plan_module


def state_of(item: Any) -> Any:
    if isinstance(item, PerRank):
        return PerRank(state_of(item.value), item.on_resize)
    if isinstance(item, Module):
        return module_state(item, in_place=False)
    if isinstance(item, torch.Generator):
        return item.get_state()
    return item.state_dict() if hasattr(item, "load_state_dict") else item


def _assign(holder: Any, key: Any, value: Deferred | None) -> None:
    if value:
        holder[key] = value()


def _place(path: str, key: object) -> str:
    return join(path, segment(str(key)))


def _is_private(key: object) -> bool:
    """Such keys come and go with a library's versions."""
    return isinstance(key, str) and key.startswith("_")


def _shapes(state: Any, path: str) -> Iterator[tuple[str, object]]:
    if arrays.is_array(state):
        yield path, tuple(state.shape)
    elif isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            if isinstance(item, dict | list | tuple) or arrays.is_array(item):
                yield from _shapes(item, _place(path, key))


class _KeysAndShapes:
    """A state dict's own keys, and the shapes of its arrays at any depth."""

    def __init__(self, state: Any, path: str) -> None:
        keys = state if isinstance(state, dict) else ()
        self._keys = dict.fromkeys(_place(path, key) for key in keys if not _is_private(key))
        self._shapes = dict(_shapes(state, path))

    def not_in(self, other: _KeysAndShapes) -> list[str]:
        return [key for key in self._keys if key not in other._keys] + [
            path for path, shape in self._shapes.items() if other._shapes.get(path, shape) != shape
        ]


class ExtraRestorer:
    def __init__(self, plan: RestorePlan) -> None:
        self._plan = plan
        self.dropped: list[str] = []  # What objects were given and did not take, once applied.

    def plan(self, extra: MutableMapping[str, Any], node: Node | None) -> list[Apply]:
        stored = node.children if node else {}
        parts = {key: segment(key, extra) for key in extra}
        return [
            self._plan_item(extra, key, stored.get(part), join("extra", part))
            for key, part in parts.items()
        ]

    def _plan_item(self, holder: Any, key: Any, node: Node | None, path: str) -> Apply:
        plan, item = self._plan, holder[key]
        if node is None:
            plan.missing(None, path)
            return lambda: None
        if isinstance(item, PerRank) != (node.kind == "per_rank"):
            marked, unmarked = (
                ("state", "checkpoint") if isinstance(item, PerRank) else ("checkpoint", "state")
            )
            raise Mismatch(f"{quote(path)} is per-rank in the {marked}, and not in the {unmarked}")
        if isinstance(item, PerRank):
            own = plan.own(node, item.on_resize)
            if own is None and plan.resized:
                return lambda: None
            return self._plan_item(vars(item), "value", own, path)
        if isinstance(item, Module):
            return plan_module(plan, item, node, path)
        if isinstance(item, torch.Generator):
            generator = plan.load(node, "cpu")
            return lambda: item.set_state(generator())
        if hasattr(item, "load_state_dict"):
            return self._plan_object(item, node, path)
        return functools.partial(_assign, holder, key, plan.fill(item, node, path))

    def _plan_object(self, item: Any, node: Node, path: str) -> Apply:
        """An object may gain keys, and its arrays may grow, as it is used. So whether it has room
        for all that is stored shows only after it has loaded that."""
        current = item.state_dict()
        if isinstance(current, dict) and current:
            self._compare_keys(item, current, node, path)
        state, before = self._plan.load(node, None, current), _KeysAndShapes(current, path)

        def apply() -> None:
            value = state()
            stored = _KeysAndShapes(value, path)
            item.load_state_dict(value)
            if stored.not_in(before):
                self.dropped += stored.not_in(_KeysAndShapes(item.state_dict(), path))

        return apply

    def _members(self, stored: Any) -> Any:
        """One level of a stored part: a dict or a list, whose members are nodes or plain values."""
        if not isinstance(stored, Node):
            return stored
        if stored.kind in MAPPINGS:
            return {child.key: child for child in stored.children.values()}
        if stored.kind in SEQUENCES:
            return list(stored.children.values())
        return self._plan.peek(stored) if stored.kind == "value" else None

    def _compare_keys(self, item: Any, current: dict[Any, Any], part: Any, path: str) -> None:
        plan, stored = self._plan, self._members(part)
        if not isinstance(stored, dict):
            raise Mismatch(
                f"{quote(path)} is a {type(item).__name__}, and the checkpoint has no state dict "
                "there"
            )
        for key in current:
            if key not in stored and _is_private(key):
                plan.left_alone.append(_place(path, key))
            elif key not in stored:
                plan.missing(None, _place(path, key))
        # PyTorch's schedulers take whatever they are given as attributes.
        if type(item).__module__.startswith("torch.optim."):
            for key in stored:
                if key not in current and not _is_private(key):
                    plan.unused(_place(path, key))
            if "_schedulers" in current and "_schedulers" in stored:
                inner = self._members(stored["_schedulers"])
                self._compare_schedulers(item._schedulers, inner, _place(path, "_schedulers"))

    def _compare_schedulers(self, schedulers: list[Any], stored: Any, path: str) -> None:
        if not isinstance(stored, list) or len(stored) != len(schedulers):
            raise Mismatch(f"{quote(path)} has {len(schedulers)} schedulers, unlike the checkpoint")
        for at, (scheduler, part) in enumerate(zip(schedulers, stored, strict=True)):
            self._compare_keys(scheduler, scheduler.state_dict(), part, _place(path, at))
