"""Planning to restore a state that the job has, and finding what only one side has."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

from .._errors import Mismatch, list_some, quote
from .._group import Group
from .._leaves import arrays
from .._leaves.refill import Refiller
from .._leaves.values import encode
from .._native import abi
from .._native.report import Report
from .flatten import children, holds_arrays, is_walked, split_object
from .load_plan import Deferred, LoadPlan, differs, own_shards, ready
from .markers import PerRank
from .paths import join
from .stored import ARRAYS, MAPPINGS, SEQUENCES, Node, StoredState

_WORDS = {
    "torch": "a tensor",
    "numpy": "an array",
    "composite": "a sparse, quantized or subclassed tensor",
    "object": "an object",
    "value": "a plain value",
    "bytes": "bytes",
    "pickle": "a pickle, which only a Checkpointer or a ckptd.dcp.Reader opens,",
    "per_rank": "per-rank",
}


def _other_kind(node: Node, target: object) -> Mismatch:
    ours = "per-rank" if isinstance(target, PerRank) else f"a {type(target).__name__}"
    if not node.path and hasattr(target, "state_dict"):
        return Mismatch(f"the state is {ours}; give its state_dict() in its place")
    return differs(node, _WORDS.get(node.kind, f"a {node.kind}"), ours)


def _copy_into(target: Any, value: Deferred) -> None:
    target.detach().copy_(value())


def _must_stay(target: Any) -> bool:
    """An optimizer may train it, or it is sharded."""
    return (getattr(target, "requires_grad", False) and target.is_leaf) or arrays.is_dtensor(target)


class RestorePlan(LoadPlan):
    def __init__(self, stored: StoredState, root: Node) -> None:
        super().__init__(stored, root)
        self.refiller = Refiller()
        self._missing: list[str] = []
        self._unused: list[str] = []  # Parts of what is read, for which the state has no place.
        self._tops_missed: set[str] = set()  # As `_tops_read`, of those that are missing.

    def unused(self, path: str) -> None:
        self._unused.append(path)

    def missing(self, target: Any, path: str) -> None:
        inner = children(target, path) if is_walked(target, path) else []
        for part, _, item in inner:
            self.missing(item, join(path, part))
        if not inner:
            self._missing.append(path)
            if arrays.is_array(target):
                self._tops_missed.add(path.partition("/")[0])

    def fill(self, target: Any, node: Node | None, path: str) -> Deferred | None:
        """Restores in place. Returns what must take the target's place, if that cannot be done."""
        if node is None:
            self.missing(target, path)
        elif isinstance(target, PerRank):
            self._fill_per_rank(target, node)
        elif node.kind in ARRAYS or node.kind == "composite":
            return self._fill_array(target, node)
        elif self.is_plain(node) and not holds_arrays(target, path):
            encode(target, node.path)  # An object that could not be saved is not replaced either.
            return self.replace(target, node)
        elif node.kind == "object":
            return self._fill_object(target, node)
        elif isinstance(target, dict) and node.kind in MAPPINGS:
            self._set_later(target, self._fill_children(target, node))
        elif isinstance(target, list | tuple) and node.kind in SEQUENCES:
            changes = self._fill_children(target, node)
            if isinstance(target, tuple):
                make = getattr(target, "_make", tuple)
                items = [changes.get(at, ready(item)) for at, item in enumerate(target)]
                return (lambda: make(item() for item in items)) if changes else None
            self._set_later(target, changes)
        else:
            raise _other_kind(node, target)
        return None

    def _fill_children(self, target: Any, node: Node) -> dict[Any, Any]:
        changes = {
            key: self.fill(item, node.children.get(part), join(node.path, part))
            for part, key, item in children(target, node.path)
        }
        return {key: change for key, change in changes.items() if change}

    def _set_later(self, target: Any, changes: dict[Any, Deferred]) -> None:
        def change() -> None:
            for key, value in changes.items():
                target[key] = value()

        self._then.append(change)

    def _fill_per_rank(self, target: PerRank[Any], node: Node) -> None:
        inner: Node | None = node
        if node.kind == "per_rank":
            inner = self.own(node, target.on_resize)
        elif not all(leaf.entry and leaf.entry.flags & abi.VIEW_PER_RANK for leaf in node.units()):
            raise _other_kind(node, target)
        if inner or not self.resized:
            change = self.fill(target.value, inner, node.path)
            self._set_later(vars(target), {"value": change} if change else {})

    def _fill_array(self, target: Any, node: Node) -> Deferred | None:
        if not arrays.is_array(target):
            raise _other_kind(node, target)
        if node.layout == "shards" or (node.layout and arrays.is_dtensor(target)):
            self.claim(node)
            for part, child in own_shards(target, node):
                if change := self._fill_array(part, child):
                    self._then.append(functools.partial(_copy_into, part, change))
            return None
        if arrays.is_composite(target) != (node.kind == "composite"):
            raise _other_kind(node, target)
        if node.kind != "composite":
            self.into(arrays.describe(target, node.path, written=True), node)
            return None
        from .._leaves import composites

        info = composites.composite_info(target, node.path)
        theirs, ours = (
            f"{one.get('class', one['layout'])} {one['dtype']} {one['shape']}"
            for one in (node.info, info)
        )
        if theirs != ours:
            raise differs(node, theirs, ours)
        if node.layout == "subclass" and info["context"] == node.info["context"]:
            parts = composites.decompose(target, node.path)
            if parts.keys() == {child.key for child in node.children.values()}:
                self.claim(node)
                for key, change in self._fill_children(parts, node).items():
                    self._then.append(functools.partial(_copy_into, parts[key], change))
                return None
        return self.load(node, target.device)

    def _fill_object(self, target: Any, node: Node) -> Deferred:
        found = split_object(target, node.path)
        if found is None or any(node.info.get(key) != one for key, one in found[0].items()):
            raise _other_kind(node, target)
        return self.replace(target, node)

    def replace(self, target: Any, node: Node) -> Deferred:
        """Takes the stored value whole, into the target's own tensors where they fit."""
        value = self._load_reusing(target, node)
        return lambda: self.refiller.put(target, value())

    def _has_room(self, target: Any, node: Node) -> bool:
        """Not if something else is read into its memory, as when it began as the model's own."""
        if node.kind not in ARRAYS or not arrays.can_be_filled(target):
            return False
        array = arrays.describe(target, node.path)
        ours = array.kind, array.info["dtype"], array.global_shape
        fits = ours == (node.kind, node.info["dtype"], node.shape)
        return fits and array.address not in self._addresses

    def _load_reusing(self, target: Any, node: Node) -> Deferred:
        if target is None and node.kind == "per_rank":
            target = PerRank(None, node.info["on_resize"])
        if isinstance(target, PerRank) and node.kind == "per_rank":
            if own := self.own(node, target.on_resize):
                self._set_later(vars(target), {"value": self.replace(target.value, own)})
            elif not self.resized:
                self.missing(None, node.path)
            return ready(target)
        stays = arrays.is_array(target) and (_must_stay(target) or self._has_room(target, node))
        if stays or isinstance(target, PerRank) or node.kind == "per_rank":
            return self.fill(target, node, node.path) or ready(target)
        if node.kind not in (*MAPPINGS, *SEQUENCES, "object"):
            return self.load(node, None, target if arrays.is_tensor(target) else None)
        self._read.add(id(node))
        ours = target
        if node.kind == "object":  # What passes through a deque is seldom the job's own memory.
            found = None if node.info.get("type") == "deque" else split_object(target, node.path)
            ours = found[1] if found else None
        if isinstance(ours, list | tuple):
            ours = dict(enumerate(ours))
        items = {
            child.key: self.replace(ours.get(child.key) if isinstance(ours, dict) else None, child)
            for child in node.children.values()
        }
        return lambda: self._compose(node, items)

    def _unread(self, group: Group) -> list[str]:
        """What no rank reads, and what this one leaves of its own parts."""
        shared = list(self._stored.root.units())  # Ranks may have selected different parts.
        read = group.any_of([id(unit) in self._read for unit in shared])
        by_any = self._read.union(id(unit) for unit in itertools.compress(shared, read))
        units = list(self._root.units())
        unread = [unit for unit in units if id(unit) not in by_any]
        for unit in units:
            if unit.own and id(unit) in self._read:
                unread += [inner for inner in unit.own.units() if id(inner) not in self._read]
        return [unit.path for unit in unread] + self._unused

    def require_some_of_each_part(self, group: Group) -> None:
        """Collective. A part that both sides have, such as "model", must get some tensor."""
        tops = self._stored.root.children.values()
        parts = [top.path for top in tops if any(unit.kind in ARRAYS for unit in top.units())]
        read = group.any_of([part in self._tops_read for part in parts])
        missed = group.any_of([part in self._tops_missed for part in parts])
        for part, is_read, is_missed in zip(parts, read, missed, strict=True):
            if is_missed and not is_read:
                lacking = [path for path in self._missing if path.partition("/")[0] == part]
                raise Mismatch(
                    f"no tensor would be restored in {quote(part)}; the checkpoint lacks "
                    f"{list_some(lacking) or 'those of another rank'}"
                )

    def check(self, group: Group, strict: bool, advice: str = "") -> list[str]:
        """Collective. Raises on all ranks if the state of any does not match. Gives the unread."""
        unread = self._unread(group)
        reads, reads_arrays, misses, misses_arrays = group.any_of(
            [bool(self._views), bool(self._tops_read), bool(self._missing), bool(self._tops_missed)]
        )
        with group.together():
            faults = [
                f"the {who} lacks {list_some(names)}"
                for who, names in (("checkpoint", self._missing), ("state", unread))
                if names
            ]
            if strict and faults:
                raise Mismatch("; ".join(faults) + advice)
            if (misses and not reads) or (misses_arrays and not reads_arrays):
                nothing = "no tensor" if reads else "nothing"
                raise Mismatch("; ".join([f"{nothing} would be restored", *faults]))
        return unread

    def carry_out(self, group: Group, strict: bool, advice: str = "") -> Report:
        """Collective. If any rank's state does not match, none writes anything."""
        unread = self.check(group, strict, advice)
        with group.together():
            report = self.transfer()
        return dataclasses.replace(report, missing=self._missing, unread=unread)
