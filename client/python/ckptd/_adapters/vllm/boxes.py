"""Which boxes of each stored tensor this rank's part of a model takes.

vLLM finds that out for its own weight updates, by tracing the model's `load_weights` with tensors
that have no data. It takes a tensor whole if the loader does more with it than slice and copy.
"""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import direct, plan_loads
from vllm.model_executor.model_loader.reload.trace import TraceTensor

from ..._leaves.tensors import dtype_of
from ..._log import log
from ..._state.load_plan import Boxes
from ..._state.stored import Node

_MODEL_CODE = ("vllm.model_executor.", "vllm.models.")


def _containers(model: Any) -> Iterator[Any]:
    """The dicts, lists and sets in which the model's modules and tensors keep their attributes."""
    seen, left = set(), [model]
    while left:
        one = left.pop()
        if id(one) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, dict | list | set):
            yield one
            left += one.values() if isinstance(one, dict) else one
        elif hasattr(one, "__dict__") and (
            isinstance(one, torch.nn.Module | torch.Tensor)
            or type(one).__module__.startswith(_MODEL_CODE)
        ):
            left.append(vars(one))


@contextlib.contextmanager
def _as_in_an_update(model: Any) -> Iterator[None]:
    """vLLM traces only during an update. What it or a loader notes meanwhile is then undone."""
    before = [(one, one.copy()) for one in _containers(model)]
    try:
        direct.record_checkpoint_layout(model)
        direct.begin_direct_reload(model)
        yield
    finally:
        for one, content in before:
            one.clear()
            (one.extend if isinstance(one, list) else one.update)(content)


def own_boxes(model: Any, tensors: dict[str, Node]) -> dict[str, Boxes]:
    """Of a model that has not been loaded yet. A tensor that is not listed is needed whole."""
    if not direct.direct_reload_enabled():
        return {}
    described = [
        ParamMeta(name, dtype_of(node.info, name), node.shape) for name, node in tensors.items()
    ]
    try:
        with _as_in_an_update(model):
            plan = plan_loads(model, described)
            # What the model keeps for later, the trace has not seen it use.
            gc.collect()
            kept = {one._name for one in gc.get_objects() if type(one) is TraceTensor}
    except RuntimeError as error:
        log(logging.WARNING, f"this rank reads whole tensors, since vLLM cannot slice: {error}")
        return {}
    return {name: plan.get_boxes(name) or () for name in tensors if name not in kept}
