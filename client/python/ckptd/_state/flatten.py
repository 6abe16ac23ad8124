"""A nested state as named views, and the tree that records how they fit together.

Each array is a tensor, and each plain value a blob, under its path. Containers that hold an array
are walked, and so are dicts of str keys; any other is one plain value. Ranks may hold different
parts of a state, so each stores its own tree, under its digest; equal trees are then stored once.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any

from .._errors import unsupported
from .._leaves import arrays, objects
from .._leaves.memory import Array, Info
from .._leaves.values import SCALARS, check_depth, dump, encode, mapping_kind
from .._native import abi
from .._native.handles import Handle
from .._native.views import View, blob_view
from .markers import ByShard, Flagged, Noted, PerRank
from .paths import RANK_TREE, SHARED_TREES, Key, join, segment

Tree = list[Any]  # A kind, its info, and for a container its [key, tree] pairs.

TREE_VERSION = 1


def holds_arrays(value: object, path: str, depth: int = 0) -> bool:
    check_depth(path, depth)
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if SCALARS.issuperset(map(type, items)):
            return False
        return any(holds_arrays(item, path, depth + 1) for item in items)
    if isinstance(value, PerRank | Flagged | Noted | ByShard) or arrays.is_array(value):
        return True
    found = None if type(value) in SCALARS else objects.split(value)
    return found is not None and holds_arrays(found[1], path, depth + 1)


def children(value: Any, path: str) -> list[tuple[str, Key, Any]]:
    """The path segment, the key and the item of each place in a container."""
    if not isinstance(value, dict):
        return [(str(at), at, item) for at, item in enumerate(value)]
    return [(segment(key, value), key, item) for key, item in value.items()]


def is_walked(value: object, path: str) -> bool:
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return not isinstance(value, Counter) or holds_arrays(value, path)
    if isinstance(value, dict) and not all(
        type(key) is int or isinstance(key, str) for key in value
    ):
        return False
    return isinstance(value, dict | list | tuple) and holds_arrays(value, path)


def split_object(value: Any, path: str) -> tuple[Info, objects.Parts] | None:
    """The parts of a value that is not walked."""
    if not isinstance(value, dict):
        return objects.split(value)
    if holds_arrays(list(value), path):
        raise unsupported(path, "has a tensor as a key", "use names as its keys")
    return objects.split_pairs(value)


class FlatState:
    """What one rank saves."""

    def __init__(self) -> None:
        self.views: list[View] = []
        self.base: Handle | None = None  # A state with more views, whose memory `owners` keep.
        self.owners: list[object] = []
        self.gpus: set[int] = set()
        self.replicas: set[str] = set()  # Names that should not differ between ranks, and may.
        self.rank_trees: dict[str, Tree] = {}

    def add_array(self, array: Array, path: str, flags: int) -> Tree:
        self.views += [box.view(path, flags) for box in array.boxes()]
        if array.gpu is not None:
            self.gpus.add(array.gpu)
        if array.replicated and not flags & abi.VIEW_MAY_DIFFER:
            self.replicas.add(path)
        return [array.kind, array.info]

    def add_blob(self, path: str, data: bytes, flags: int) -> None:
        self.views.append(blob_view(path, data, flags))

    def add(self, value: Any, path: str = "", flags: int = 0, depth: int = 0) -> Tree:
        check_depth(path, depth)
        if isinstance(value, Flagged):
            return self.add(value.value, path, flags | value.flags, depth)
        if isinstance(value, Noted):
            kind, info, *rest = self.add(value.value, path, flags, depth)
            return [kind, {**info, value.note: True}, *rest]
        if isinstance(value, PerRank):
            tree = self.add(value.value, path, flags | abi.VIEW_PER_RANK, depth + 1)
            if flags & abi.VIEW_PER_RANK:
                return tree
            self.rank_trees[path] = tree
            return ["per_rank", {"on_resize": value.on_resize}]
        if is_walked(value, path):
            kind = "list" if isinstance(value, list) else "tuple"
            pairs = [
                [key, self.add(item, join(path, part), flags, depth + 1)]
                for part, key, item in children(value, path)
            ]
            named = objects.split(value) if hasattr(value, "_fields") else None
            info = named[0] if named else {}
            return [mapping_kind(value) if isinstance(value, dict) else kind, info, pairs]
        return self.add_leaf(value, path, flags, depth)

    def add_leaf(self, value: Any, path: str, flags: int, depth: int) -> Tree:
        if isinstance(value, ByShard) or arrays.is_composite(value):
            from .._leaves import composites

            value = value.value if isinstance(value, ByShard) else value
            flags |= abi.VIEW_MAY_DIFFER if composites.is_sharded(value) else 0
            parts = self.add(composites.decompose(value, path), path, flags, depth)[2]
            return ["composite", composites.composite_info(value, path), parts]
        if arrays.is_array(value):
            return self.add_array(arrays.describe(value, path), path, flags)
        if holds_arrays(value, path, depth) and (found := split_object(value, path)):
            return ["object", found[0], self.add(found[1], path, flags, depth + 1)[2]]
        raw = type(value) is bytes
        self.add_blob(path, value if raw else dump(encode(value, path, depth)), flags)
        return ["bytes" if raw else "value", {}]

    def finish(self, tree: Tree) -> None:
        shared = dump({"version": TREE_VERSION, "tree": tree})
        self.add_blob(SHARED_TREES + hashlib.sha256(shared).hexdigest()[:32], shared, 0)
        if self.rank_trees:
            own = dump({"version": TREE_VERSION, "tree": self.rank_trees})
            self.add_blob(RANK_TREE, own, abi.VIEW_PER_RANK)


def flatten(state: object) -> FlatState:
    flat = FlatState()
    flat.finish(flat.add(state))
    return flat
