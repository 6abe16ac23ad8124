"""Where a checkpoint has its model, its optimizer and the rest, whatever program saved it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from .._state.stored import MAPPINGS, Node

_MODELS = ("model", "model_state_dict", "state_dict")
_OPTIMIZERS = ("optimizer", "optim", "optimizers", "optimizer_state_dict")


class Parts(NamedTuple):
    model: Node | None
    optimizer: Node | None
    extra: Node | None
    foreign: bool  # No Checkpointer has saved it.


def _first(node: Node, names: tuple[str, ...]) -> Node | None:
    found = (node.children[name] for name in names if name in node.children)
    return next((one for one in found if one.kind in MAPPINGS), None)


def find_parts(root: Node) -> Parts:
    parts = root.children
    if "rng" in parts and parts["rng"].kind == "per_rank":
        return Parts(parts.get("model"), parts.get("optimizer"), parts.get("extra"), False)
    # DCP's tutorials keep both in one Stateful.
    holders = [one for one in (root, *parts.values()) if _first(one, _MODELS)]
    holder = holders[0] if holders else root
    model, optimizer = _first(holder, _MODELS), _first(holder, _OPTIMIZERS)
    rest = {
        part: node
        for part, node in (parts | holder.children).items()
        if not any(node is one for one in (holder, model, optimizer))
    }
    if "extra" in rest:
        rest |= rest["extra"].children
    return Parts(model, optimizer, dataclasses.replace(root, children=rest), True)


def without_paths(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning's dict without its ModelCheckpoints' states, whose paths are the URLs of steps. A
    trainer that is not attached would try to remove those as files."""
    if "callbacks" not in checkpoint:
        return checkpoint
    states = checkpoint["callbacks"].items()
    return checkpoint | {
        "callbacks": {key: one for key, one in states if "best_k_models" not in one}
    }
