"""Optimizers that wrap another, or that shard its state."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from .._errors import InvalidArgument, explained


def is_optimizer(value: object) -> bool:
    """A wrapper need not derive from Optimizer."""
    if isinstance(value, Optimizer):
        return True
    methods = all(hasattr(type(value), name) for name in ("step", "state_dict", "load_state_dict"))
    return methods and hasattr(value, "param_groups")


def layers(optimizer: Any) -> list[Any]:
    """The optimizer, and then those that it wraps."""
    found = [optimizer]
    while inner := [
        one for one in vars(found[-1]).values() if is_optimizer(one) and one not in found
    ]:
        found.append(inner[0])
    return found


def zero_layer(optimizer: Any) -> Any:
    """Its ZeroRedundancyOptimizer, whose `optim` has this rank's parameters, or None."""
    for layer in layers(optimizer):
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(layer).__mro__):
            if layer._overlap_with_ddp:
                raise InvalidArgument(
                    "a ZeroRedundancyOptimizer cannot be resumed with overlap_with_ddp; turn it off"
                )
            return layer
    return None


def class_names(optimizer: Any) -> set[str]:
    """The classes whose state it can go on from. AdamW derives from Adam, and is not one."""
    names = set()
    for layer in layers(optimizer):
        for kind in type(layer).__mro__:
            names.add(kind.__name__)
            if kind.__module__.startswith("torch.optim."):
                break
    return names


def state_dict_of(optimizer: Any) -> Any:
    """It uses no collective, so it has only this rank's part of a sharded state."""
    if zero := zero_layer(optimizer):
        packed = Optimizer.state_dict(zero)
        parameters = enumerate(one for group in zero.param_groups for one in group["params"])
        state = zero.optim.state
        return packed | {"state": {at: state[one] for at, one in parameters if one in state}}
    with explained(
        InvalidArgument, f"{type(optimizer).__name__}.state_dict", "a checkpoint needs it"
    ):
        return optimizer.state_dict()


def has_usual_form(packed: Any) -> bool:
    return isinstance(packed, dict) and packed.keys() >= {"state", "param_groups"}
