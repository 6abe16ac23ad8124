"""Objects in `extra` that have a state of their own: schedulers, data loaders and the like."""

from __future__ import annotations

import copy
import logging
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import InvalidArgument, Mismatch, explained, quote
from .._leaves import arrays
from .._log import log
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import MAPPINGS, SEQUENCES, Node
from .module_restorer import Apply

_REMEDY = "make that object as the job that saved did. The rest has been partly restored"


def is_stateful(value: object) -> bool:
    return isinstance(value, torch.Generator) or (
        not isinstance(value, type) and hasattr(value, "load_state_dict")
    )


def state_dict_of(item: Any, path: str) -> Any:
    if isinstance(item, torch.Generator):
        return item.get_state()
    with explained(InvalidArgument, f"the state_dict of {quote(path)}", "a checkpoint needs it"):
        return item.state_dict()


def state_dict_if_any(item: Any, path: str, warn: bool = False) -> Any:
    """Before the first step, an object may have no state to give."""
    try:
        return state_dict_of(item, path)
    except InvalidArgument as error:
        if warn:
            log(logging.WARNING, f"{error}, so the first save will fail unless it works by then")
        return None


def _typed_as(value: Any, like: Any) -> Any:
    """What a checkpoint does not record is taken from the object's present state."""
    if isinstance(value, dict) and isinstance(like, dict):
        items = {key: _typed_as(item, like.get(key)) for key, item in value.items()}
        if type(like) not in (dict, OrderedDict, Counter):
            value = copy.copy(like)
            value.clear()
        for key, item in items.items():
            value[key] = item
    elif isinstance(value, list) and isinstance(like, list):
        value[: len(like)] = list(map(_typed_as, value, like))
    elif torch.is_tensor(value) and torch.is_tensor(like) and like.requires_grad and like.is_leaf:
        trained = isinstance(like, torch.nn.Parameter)
        return torch.nn.Parameter(value) if trained else value.requires_grad_()
    return value


def _set_generator(generator: torch.Generator, state: Any, path: str) -> None:
    with explained(Mismatch, f"the set_state of {quote(path)}", _REMEDY):
        generator.set_state(state.get_state() if isinstance(state, torch.Generator) else state)


def _as_dcp_would(value: Any, like: Any) -> Any:
    """DCP makes every key a string and drops empty dicts, and loads into the job's own dicts."""
    if isinstance(value, list) and isinstance(like, list):
        return [*map(_as_dcp_would, value, like), *value[len(like) :]]
    if not (isinstance(value, dict) and isinstance(like, dict)):
        return value
    keys, result = {str(key): key for key in like}, copy.copy(like)
    result.clear()
    for stored, item in (_empty_dicts(like) | value).items():
        key = keys.get(stored, stored)
        result[key] = _as_dcp_would(item, like.get(key))
    return result


def _empty_dicts(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: {} for key, item in state.items() if isinstance(item, dict) and not item}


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


class StatefulRestorer:
    def __init__(self, plan: RestorePlan, foreign: bool) -> None:
        self._plan, self.foreign = plan, foreign
        self.dropped: list[str] = []  # What objects were given and did not take, once applied.

    def plan(self, item: Any, node: Node, path: str) -> Apply:
        """An object may gain keys, and its arrays may grow, as it is used. So whether it has room
        for all that is stored shows only after it has loaded that."""
        if isinstance(item, torch.Generator):
            generator = self._plan.load(node, "cpu")
            return lambda: _set_generator(item, generator(), path)
        current = state_dict_if_any(item, path)
        if isinstance(current, dict) and current:
            self._compare_keys(item, current, node, path)
        state, before = self._plan.load(node, None, current), _KeysAndShapes(current, path)

        def apply() -> None:
            value = _typed_as(_as_dcp_would(state(), current) if self.foreign else state(), current)
            stored = _KeysAndShapes(value, path)
            with explained(Mismatch, f"the load_state_dict of {quote(path)}", _REMEDY):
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
        return self._plan.peek(stored) if self._plan.is_plain(stored) else None

    def _compare_keys(self, item: Any, current: dict[Any, Any], part: Any, path: str) -> None:
        plan, stored = self._plan, self._members(part)
        if not isinstance(stored, dict):
            raise Mismatch(
                f"{quote(path)} is a {type(item).__name__}, and the checkpoint has no state dict "
                "there"
            )
        if self.foreign:
            stored = _empty_dicts(current) | stored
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
