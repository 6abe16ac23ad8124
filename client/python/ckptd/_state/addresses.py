"""Where the arrays of a state are, to tell whether any has been given other memory."""

from __future__ import annotations

from typing import Any

from .._errors import Error
from .._leaves import arrays
from .flatten import children, holds_arrays, is_walked, split_object
from .markers import PerRank
from .paths import join

Addresses = dict[str, object]


def addresses_in(value: Any, path: str = "") -> Addresses:
    if isinstance(value, PerRank):
        return addresses_in(value.value, path)
    if arrays.is_array(value) and not arrays.is_composite(value):
        try:
            boxes = arrays.describe(value, path).boxes()
        except Error:  # It has no memory at present.
            return {}
        return {
            path: [(box.address, box.shape, box.strides) for box in boxes if not box.write_back]
        }
    if arrays.is_array(value):
        return {path: id(value)}
    if not is_walked(value, path):
        parts = split_object(value, path) if holds_arrays(value, path) else None
        value = parts[1] if parts else {}
    found: Addresses = {}
    for part, _, item in children(value, path):
        found |= addresses_in(item, join(path, part))
    return found
