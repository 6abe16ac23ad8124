"""Flattening a state again and again, as a training loop does, in a fraction of the time.

From one save to the next, ordinary tensors keep their names, layouts and addresses. A quick walk
confirms that, and the views of the last save are then used again. Only the other leaves are redone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .._leaves import tensors
from .._leaves.values import MAX_DEPTH
from .._leaves.wrappers import local_part
from .._native.handles import Handle
from .._native.views import make_state
from .flatten import FlatState, Tree, flatten, is_walked
from .markers import Flagged, Noted, PerRank

_KEYS = frozenset((str, int))


def _is_cacheable(value: Any) -> bool:
    return type(local_part(value)) in tensors.ORDINARY


class _Outline:
    """Two states with equal marks differ only in `others`, and in their tensors."""

    def __init__(self) -> None:
        self.marks: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self.others: list[object] = []

    def walk(self, items: Iterable[Any], depth: int = 0) -> None:
        if depth > MAX_DEPTH + 1:
            raise TypeError("the state is nested too deep")
        marks, ordinary = self.marks, tensors.ORDINARY
        for item in items:
            kind = type(item)
            marks.append(kind)
            if kind in ordinary:
                self.tensors.append(item)
            elif (
                kind is dict
                and ordinary.issuperset(kinds := [*map(type, item.values())])
                and _KEYS.issuperset(keys := [*map(type, item)])
            ):
                marks += len(item), *keys, *item, *kinds  # The usual case of the next.
                self.tensors += item.values()
            elif is_walked(item, ""):
                marks.append(len(item))
                if isinstance(item, dict):
                    marks += *map(type, item), *item
                self.walk(item.values() if isinstance(item, dict) else item, depth + 1)
            elif isinstance(item, Flagged | PerRank):
                marks.append(item.flags if isinstance(item, Flagged) else item.on_resize)
                self.walk((item.value,), depth + isinstance(item, PerRank))
            elif isinstance(item, Noted):
                marks.append(item.note)
                self.walk((item.value,), depth)
            elif _is_cacheable(item):
                marks += item.shape, item.placements, item.device_mesh
                self.tensors.append(local_part(item))
            else:
                self.others.append(item)


class _CachedPart(FlatState):
    """Takes the ordinary tensors and the trees. The other leaves go to `rest`."""

    def __init__(self) -> None:
        super().__init__()
        self.rest = FlatState()
        self.places: list[tuple[tuple[str, int, int], Tree]] = []  # Of the other leaves.

    def add_leaf(self, value: Any, path: str, flags: int, depth: int) -> Tree:
        if _is_cacheable(value):
            return super().add_leaf(value, path, flags, depth)
        tree = self.rest.add_leaf(value, path, flags, depth)
        self.places.append(((path, flags, depth), tree))
        return tree


class CachingFlattener:
    """Keeps none of the state's memory alive."""

    def __init__(self) -> None:
        self._marks: list[object] | None = None
        self._tensor_marks: tensors.Marks = []
        self._cached = _CachedPart()
        self._base: Handle | None = None

    def flatten(self, state: object) -> FlatState:
        outline = _Outline()
        try:
            outline.walk((state,))
        except TypeError:  # The slow way raises it too, with its path.
            return flatten(state)
        same = outline.marks == self._marks and tensors.have_marks(
            outline.tensors, self._tensor_marks
        )
        flat = self._from_cache(outline) if same else None
        if flat is None:
            marks = tensors.marks(outline.tensors)
            if marks is None or not all(map(tensors.is_read_in_place, outline.tensors)):
                return flatten(state)
            self._marks = None  # Until all is in place: a signal's handler may raise at any line.
            flat, self._tensor_marks = self._fill_cache(state), marks
            self._marks = outline.marks
        if flat.rank_trees:  # A PerRank is inside an object, and the cached trees lack it.
            return flatten(state)
        flat.base = self._base
        flat.owners = [tensors.storages(outline.tensors), self._cached.owners]
        flat.gpus |= self._cached.gpus
        flat.replicas |= self._cached.replicas
        return flat

    def _from_cache(self, outline: _Outline) -> FlatState | None:
        flat = FlatState()
        for value, (place, tree) in zip(outline.others, self._cached.places, strict=True):
            if flat.add_leaf(value, *place) != tree:
                return None
        return flat

    def _fill_cache(self, state: object) -> FlatState:
        cached = _CachedPart()
        cached.finish(cached.add(state))
        self._base = make_state(cached.views)
        self._cached = cached
        cached.owners = [view.owner for view in cached.views if isinstance(view.owner, bytes)]
        flat, cached.rest, cached.views = cached.rest, FlatState(), []
        return flat
