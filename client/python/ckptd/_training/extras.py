"""The Checkpointer's `extra`: objects with state dicts, generators, tensors and plain values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch.nn import Module

from .._errors import InvalidArgument, InvalidType, Mismatch, quote
from .._leaves.values import MAX_DEPTH, SCALARS, mapping_kind
from .._state.flatten import children, is_walked
from .._state.load_plan import MAKERS, Deferred, ready
from .._state.markers import Noted, PerRank
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import MAPPINGS, SEQUENCES, Node
from .module_restorer import Apply
from .optimizer_layers import is_optimizer
from .stateful import StatefulRestorer, is_stateful

# Notes in the checkpoint.
_ADDED = "added"  # To `extra` itself, after the Checkpointer was made.
_LOST_KEYS = "lost_keys"  # Of those that the dict had then.
_STATE_DICT = "state_dict"


def _items(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every part at any depth of dicts, lists and tuples, with its path."""
    yield path, value
    if isinstance(value, PerRank):
        yield from _items(value.value, path)
    elif _is_container(value) and path.count("/") < MAX_DEPTH:
        for part, _, item in children(value, path):
            if type(item) not in SCALARS:
                yield from _items(item, join(path, part))


def _is_container(value: object) -> bool:
    keys = value if isinstance(value, dict) else ()
    plain = isinstance(value, dict | list | tuple) and not is_stateful(value)
    return plain and all(type(key) is int or isinstance(key, str) for key in keys)


def _has_objects(value: Any, path: str) -> bool:
    return any(is_stateful(item) for _, item in _items(value, path))


class Extra:
    def __init__(self, extra: MutableMapping[str, Any] | None) -> None:
        self.dict = {} if extra is None else extra
        if not isinstance(self.dict, MutableMapping):
            raise InvalidType(f"extra must be a dict, not {type(extra).__name__}")
        self.first_keys: dict[str, set[Any]] = {"extra": set(self.dict)}
        for path, item in self.items():
            if is_optimizer(item):
                raise InvalidArgument(f"{quote(path)} is an optimizer; give it in optimizer=")
            if isinstance(item, dict) and is_walked(item, path):
                self.first_keys[path] = set(item)

    def items(self) -> Iterator[tuple[str, Any]]:
        for key, item in self.dict.items():
            yield from _items(item, join("extra", segment(key, self.dict)))

    def adopt_notes(self, node: Node, path: str) -> None:
        """The next process must be told too, though this one may have begun with a changed dict."""
        keys = self.first_keys.setdefault(path, set())
        keys -= {child.key for child in node.children.values() if child.info.get(_ADDED)}
        if node.info.get(_LOST_KEYS):
            keys.add(object())

    def collect(
        self, module_state: Callable[[str, Module], Any], object_state: Callable[[Any, str], Any]
    ) -> Any:
        def state_of(item: Any, path: str) -> Any:
            if isinstance(item, PerRank):
                return PerRank(state_of(item.value, path), item.on_resize)
            if isinstance(item, Module):
                return Noted(module_state(path, item), _STATE_DICT)
            if is_stateful(item):
                return Noted(object_state(item, path), _STATE_DICT)
            if path not in self.first_keys and not _has_objects(item, path):
                return item
            if not _is_container(item):
                return item
            parts = {
                key: state_of(one, join(path, part)) for part, key, one in children(item, path)
            }
            if not isinstance(item, dict):
                return list(parts.values())
            return noted(_same_kind(item, parts), path)

        def noted(state: Any, path: str) -> Any:
            lost = self.first_keys.get(path, set()) - state.keys()
            return Noted(state, _LOST_KEYS) if lost and is_walked(state, path) else state

        state = {}
        for key, item in self.dict.items():
            path = join("extra", segment(key, self.dict))
            state[key] = state_of(item, path)
            if key not in self.first_keys["extra"] and not _has_objects(item, path):
                state[key] = Noted(state[key], _ADDED)
        return noted(state, "extra")


def _same_kind(old: dict[Any, Any], items: dict[Any, Any]) -> Any:
    return MAKERS[mapping_kind(old)](items)


class ExtraRestorer:
    """Plain containers and tensors take the keys and shapes that they had when they were saved."""

    def __init__(
        self,
        plan: RestorePlan,
        extra: Extra,
        plan_module: Callable[[str, Module, Node], Apply],
        foreign: bool,
    ) -> None:
        self._plan, self._extra, self._plan_module = plan, extra, plan_module
        self.objects = StatefulRestorer(plan, foreign)

    def plan(self, node: Node | None) -> Deferred:
        return self._plan_dict(self._extra.dict, node or Node("dict", "extra"), "extra")

    def _plan_dict(self, target: Any, node: Node, path: str) -> Deferred:
        values: dict[Any, Deferred] = {}
        places = {segment(key, target): key for key in target}
        for part, child in node.children.items():
            if part in places:
                values[places[part]] = self._plan_item(
                    target[places[part]], child, join(path, part)
                )
            elif child.info.get(_ADDED) if path == "extra" else not child.info.get(_STATE_DICT):
                values[child.key] = self._plan.replace(None, child)
        for part, key in places.items():
            ours = key in self._extra.first_keys.get(path, ()) and not node.info.get(_LOST_KEYS)
            if key not in values and (ours or _has_objects(target[key], path)):
                # DCP stores nothing for an empty dict.
                if not (self.objects.foreign and isinstance(target[key], dict) and not target[key]):
                    self._plan.missing(None if path == "extra" else target[key], join(path, part))
                values[key] = ready(target[key])

        def refill() -> Any:
            new = {key: value() for key, value in values.items()}
            own = target if self._plan.refiller.is_first(target) else copy.copy(target)
            own.clear()
            for key, value in new.items():
                own[key] = value
            self._extra.adopt_notes(node, path)
            return own

        return refill

    def _plan_item(self, item: Any, node: Node, path: str) -> Deferred:
        plan = self._plan
        if isinstance(item, PerRank) != (node.kind == "per_rank"):
            marked, unmarked = (
                ("state", "checkpoint") if isinstance(item, PerRank) else ("checkpoint", "state")
            )
            raise Mismatch(f"{quote(path)} is per-rank in the {marked}, and not in the {unmarked}")
        if isinstance(item, PerRank):
            if own := plan.own(node, item.on_resize):
                value = self._plan_item(item.value, own, path)
                return _then(lambda: setattr(item, "value", value()), item)
            if not plan.resized:
                plan.missing(None, path)
            return ready(item)
        if isinstance(item, Module):
            return _then(self._plan_module(path, item, node), item)
        if is_stateful(item):
            return _then(self.objects.plan(item, node, path), item)
        if isinstance(item, dict) and node.kind in MAPPINGS and _is_container(item):
            return self._plan_dict(item, node, path)
        if _has_objects(item, path):
            return self._plan_objects(item, node, path)
        if node.info.get(_STATE_DICT):
            raise Mismatch(
                f"{quote(path)} is an object's state in the checkpoint, and a "
                f"{type(item).__name__} in extra; make that object before the resume"
            )
        return plan.replace(item, node)

    def _plan_objects(self, item: Any, node: Node, path: str) -> Deferred:
        """A list or a tuple that holds objects with state dicts."""
        if isinstance(item, dict) or node.kind not in SEQUENCES or len(node.children) != len(item):
            raise Mismatch(f"{quote(path)} has other members than it has in the checkpoint")
        pairs = zip(item, node.children.items(), strict=True)
        values = [self._plan_item(one, child, join(path, part)) for one, (part, child) in pairs]
        kind = list if isinstance(item, list) else tuple
        return lambda: self._plan.refiller.put(item, kind(value() for value in values))


def _then(step: Apply, result: object) -> Deferred:
    def value() -> object:
        step()
        return result

    return value
