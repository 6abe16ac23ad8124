"""A module's state, under names that do not depend on how it is wrapped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from .._native import abi
from .._state.markers import Flagged
from .._state.paths import join, segment
from .._state.restore_plan import Deferred, RestorePlan
from .._state.stored import Node

Apply = Callable[[], object]  # Hands restored values to their owner, after the transfer.

WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def plain_name(model: Module, name: str) -> str:
    """Drops what wrappers add to a name, and keeps a submodule that is just called "module"."""
    if "module." not in name and "_orig_mod." not in name:
        return name
    kept = []
    inner: Any = model
    for part in name.split("."):
        while part not in WRAPPERS and (
            wrapped := [w for w in WRAPPERS if w in getattr(inner, "_modules", ())]
        ):
            inner = inner._modules[wrapped[0]]
        if part not in WRAPPERS and not (part == "module" and isinstance(inner, _PARALLEL)):
            kept.append(part)
        inner = getattr(inner, part, None)
    return ".".join(kept)


def module_state(model: Module, in_place: bool) -> dict[str, Any]:
    """Buffers change in the forward pass, and differ between ranks."""
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.nn.Parameter):
            value = Flagged(value, abi.VIEW_COPY | abi.VIEW_MAY_DIFFER)
        elif not in_place:
            value = Flagged(value, abi.VIEW_COPY)
        state[plain_name(model, name)] = value
    return state


def weight_names(models: list[Module]) -> list[str]:
    """The parameters in the state dicts, or all entries if hooks have left no parameter there."""
    entries = [
        (plain_name(model, name), isinstance(value, torch.nn.Parameter))
        for model in models
        for name, value in model.state_dict(keep_vars=True).items()
    ]
    return [name for name, is_parameter in entries if is_parameter] or [name for name, _ in entries]


def plan_module(plan: RestorePlan, model: Module, node: Node | None, path: str) -> Apply:
    state = model.state_dict()
    values: dict[str, Deferred | None] = {}
    for name, current in state.items():
        part = segment(plain_name(model, name))
        child = node.children.get(part) if node else None
        if child and name.rpartition(".")[2] == "_extra_state":
            values[name] = plan.load(child, None, current)
        else:
            values[name] = plan.fill(current, child, join(path, part))

    def apply() -> None:
        state.update({name: value() for name, value in values.items() if value})
        model.load_state_dict(state)  # For hooks, and for entries that were only copies.

    return apply
