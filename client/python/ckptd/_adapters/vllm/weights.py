"""Which stored tensors are a model's weights."""

from __future__ import annotations

import dataclasses

from ..._errors import Mismatch, list_some, quote
from ..._state.stored import Node, StoredState


def own_tensors(stored: StoredState, select: str) -> Node:
    """Tensors in folders below are other models', or an optimizer's, and are not read."""
    root = stored.root.select(select)
    own = {part: node for part, node in root.children.items() if node.kind == "torch"}
    if not own:
        raise Mismatch(
            f"step {stored.checkpoint.step} has no tensors directly in {quote(select or '/')}; "
            f'give "select" as one of {list_some([node.path for node in root.children.values()])}'
        )
    return dataclasses.replace(root, children=own)
