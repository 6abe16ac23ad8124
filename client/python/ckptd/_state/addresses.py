"""Telling whether an array of a state has been replaced, or given other memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._leaves import arrays
from .._native.views import View
from .flatten import children, holds_arrays, is_walked, split_object
from .markers import PerRank
from .paths import join


def _has(container: Any, key: Any, item: object) -> bool:
    try:
        return container[key] is item
    except LookupError:
        return False


class Addresses:
    """It walks the state once, so that the check adds next to nothing to an update's pause."""

    def __init__(self, state: object, views: list[View]) -> None:
        self._marks: list[tuple[str, Callable[[], object], object]] = []
        self._walk(state, "")
        for view in views:  # A storage that is resized or shared frees its memory.
            if hasattr(view.owner, "data_ptr"):
                self._mark(view.name, view.owner.data_ptr)

    def moved(self) -> list[str]:
        return sorted({path for path, read, value in self._marks if read() != value})

    def _mark(self, path: str, read: Callable[[], object]) -> None:
        self._marks.append((path, read, read()))

    def _walk(self, value: Any, path: str) -> None:
        if isinstance(value, PerRank):
            self._walk_item(vars(value), "value", value.value, path)
        elif arrays.is_tensor(value) and not arrays.is_composite(value):
            from .._leaves.wrappers import local_part

            self._mark(path, lambda: local_part(value).data_ptr())
        elif is_walked(value, path):
            for part, key, item in children(value, path):
                self._walk_item(value, key, item, join(path, part))
        elif not arrays.is_array(value) and holds_arrays(value, path):
            found = split_object(value, path)
            for key, item in found[1].items() if found else ():
                self._walk(item, join(path, str(key)))

    def _walk_item(self, container: Any, key: Any, item: Any, path: str) -> None:
        if holds_arrays(item, path):
            self._mark(path, functools.partial(_has, container, key, item))
            self._walk(item, path)
