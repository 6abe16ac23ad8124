"""Buffers that differ between ranks, such as BatchNorm's under FSDP.

A save cannot ask the other ranks whether they do. So rank 0's stand in the model's state, and each
other rank stores its own under "buffers". The server keeps equal ones once.
"""

from __future__ import annotations

import json
from typing import Any

from torch.nn import Module

from .._group import Group
from .._state.markers import PerRank
from .._state.paths import join
from .._state.restore_plan import RestorePlan
from .._state.stored import Node
from .modules import rank_buffer_names
from .names import by_name


class RankBuffers:
    def __init__(self, modules: list[tuple[str, Module]], group: Group) -> None:
        """Collective. Each module comes with its path."""
        self._first = group.rank == 0
        self._names = {} if group.size == 1 else _names(modules)
        ours = [join(path, name) for path, names in self._names.items() for name in names]
        self._of_first = set(json.loads(group.broadcast(json.dumps(ours).encode())))

    def take(self, path: str, state: dict[str, Any], taken: dict[str, Any]) -> None:
        """Adds those in a module's state to `taken`. Rank 0's may be of another shape, so a name
        stays in the state only if rank 0 lacks it, as another stage of a pipeline does."""
        for name in () if self._first else self._names.get(path, ()):
            if name in state:
                whole = join(path, name)
                taken[whole] = state.pop(name) if whole in self._of_first else state[name]

    @staticmethod
    def part(taken: dict[str, Any]) -> dict[str, Any]:
        return {"buffers": PerRank(taken, on_resize="keep")} if taken else {}


def _names(modules: list[tuple[str, Module]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path, module in modules:
        names.setdefault(path, []).extend(rank_buffer_names(module))
    return names


class StoredRankBuffers:
    def __init__(self, plan: RestorePlan, node: Node | None) -> None:
        self._plan = plan
        own = plan.own(node, "keep") if node and node.kind == "per_rank" else None
        self._own = by_name(own)

    def preferred(self, path: str, nodes: dict[str, Node]) -> dict[str, Node]:
        """A module's nodes, by name, with this rank's own in place of those that all ranks have."""
        own = {
            whole.removeprefix(f"{path}/"): node
            for whole, node in self._own.items()
            if whole.startswith(f"{path}/")
        }
        for name in own.keys() & nodes.keys():
            for unit in nodes[name].units():
                self._plan.claim(unit)
        return nodes | own
