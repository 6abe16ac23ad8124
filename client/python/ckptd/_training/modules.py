"""A module's state, to save."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidArgument, explained
from .._leaves.memory import Pieces
from .._leaves.wrappers import is_dtensor
from .._native import abi
from .._state.markers import Flagged
from . import fsdp1
from .names import dotted, plain_name

_BUFFER = abi.VIEW_COPY | abi.VIEW_MAY_DIFFER  # It changes in the forward pass.


def state_dict_of(model: Module) -> dict[str, Any]:
    """It has the model's own tensors. Under FSDP2 the call also puts their shards back."""
    if fsdp1.is_used(model):
        return fsdp1.entries(model)
    with explained(InvalidArgument, f"{type(model).__name__}.state_dict", "a checkpoint needs it"):
        return model.state_dict(keep_vars=True)


def is_weight(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter | Pieces)


def module_state(model: Module, in_place: bool) -> dict[str, Any]:
    state = {}
    for name, value in state_dict_of(model).items():
        if not is_weight(value):
            value = Flagged(value, _BUFFER)
        elif not in_place:
            value = Flagged(value, abi.VIEW_COPY)
        state[plain_name(model, name)] = value
    return state


def weight_names(models: list[Module]) -> list[str]:
    """The parameters in the state dicts, or all entries if hooks have left no parameter there."""
    entries = [
        (plain_name(model, name), is_weight(value))
        for model in models
        for name, value in state_dict_of(model).items()
    ]
    return [name for name, is_parameter in entries if is_parameter] or [name for name, _ in entries]


def _broadcasts(ddp: Any) -> bool:
    return bool(getattr(ddp, "forward_sync_buffers", ddp.broadcast_buffers))


def rank_buffer_names(model: Module) -> Iterator[str]:
    """Those that may differ between ranks: all but DTensors, and those that DDP broadcasts."""
    broadcast: set[int] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, DistributedDataParallel) and _broadcasts(module):
            broadcast.update(map(id, module.modules_buffers))
        for name, value in module._buffers.items():
            if id(value) not in broadcast and not is_dtensor(value):
                yield plain_name(model, dotted(prefix, name))
        if type(module).get_extra_state is not Module.get_extra_state:
            yield plain_name(model, dotted(prefix, "_extra_state"))
