"""Reading a checkpoint as values that `torch.load(weights_only=True)` takes."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from .._leaves import objects, tensors
from .._state.load_plan import LoadPlan
from .._state.stored import Node, StoredState
from .scratch import Scratch

_AS_THEY_ARE = ("complex", "bytearray", "pairs", "torch_dtype", "torch_device", "torch_size")


def tensors_under(node: Node) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """With those of this rank's own parts."""
    node = node.own or node
    if node.kind == "torch":
        return [(node.shape, tensors.dtype_of(node.info, node.path))]
    return [one for child in node.children.values() for one in tensors_under(child)]


class PlainPlan(LoadPlan):
    """It needs none of the job's classes. `changed` has the types that it has given up."""

    def __init__(self, stored: StoredState, scratch: Scratch) -> None:
        super().__init__(stored, stored.root)
        self._scratch = scratch
        self.changed: set[str] = set()

    def _allocate(self, node: Node, device: Any) -> Any:
        if node.kind == "torch":
            return self._scratch.take(node.shape, tensors.dtype_of(node.info, node.path))
        return super()._allocate(node, device)

    def _make_object(self, info: dict[str, Any], parts: objects.Parts) -> Any:
        if info["type"] in _AS_THEY_ARE:
            return objects.make(info, parts)
        self.changed.add(info.get("class", info["type"]).replace(":", "."))
        if info["type"] == "named_tuple":
            return tuple(parts["items"])
        if info["type"] == "dataclass":
            return parts
        return next(iter(parts.values())) if len(parts) == 1 else parts.get("items", parts)

    def loadable(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
            self.changed.add("numpy.ndarray")
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, bytes) and not value:
            return bytearray()  # It is pickled in a way that weights_only refuses.
        if type(value) in (dict, OrderedDict, Counter):
            return type(value)(
                {self.loadable(key): self.loadable(one) for key, one in value.items()}
            )
        if type(value) in (list, tuple, set, frozenset):
            kind = set if isinstance(value, frozenset) else type(value)
            return kind(map(self.loadable, value))
        return value
