"""The names of a model's state, which do not depend on how the model is wrapped."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from .._state.stored import Node

WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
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


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def by_name(folder: Node | None) -> dict[str, Node]:
    return {str(node.key): node for node in folder.children.values()} if folder else {}


def also_unwrapped(exact: dict[str, Node]) -> dict[str, Node]:
    """Adds the names that another program's state dict would have had with no wrappers."""
    bare = {
        ".".join(part for part in name.split(".") if part not in WRAPPERS): node
        for name, node in exact.items()
    }
    if all(name.startswith("module.") for name in bare):
        bare = {name.removeprefix("module."): node for name, node in bare.items()} | bare
    return bare | exact
