"""Optimizer state by parameter name, so that it fits any wrapping and sharding of the model.

state/PARAMETER/KEY        such as state/wte.weight/exp_avg
param_groups/LABEL/KEY     a group's settings, and under "params" its parameters' names
others/LABEL               whatever else an optimizer has, by the label of its first group
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InvalidArgument, list_some
from .._leaves import wrappers
from .._native import abi
from .._state.markers import ByShard, Flagged, PerRank
from .optimizer_layers import has_usual_form, layers, state_dict_of
from .parameters import ParameterNames

# Among a group's stored settings.
CLASS = "optimizer_class"
POSITION = "optimizer_group"  # Its index in the optimizer. A checkpoint need not have it.
GROUPS = "optimizer_groups"  # How many the optimizer has, with the empty ones. Nor that.
# Among the others: a state dict that cannot be divided by parameter.
WHOLE = "whole_state_dict"


def _label(members: list[str]) -> str:
    """Differs between the stages of a pipeline."""
    return f"{members[0]}+{len(members) - 1}"


def others_label(optimizer: Any, names: ParameterNames) -> str:
    return next((_label(members) for members in names.by_group(optimizer) if members), "")


def _others(packed: dict[str, Any]) -> dict[str, Any]:
    """What a state dict has besides its parameters' state and its groups."""
    indices = {index for group in packed["param_groups"] for index in group["params"]}
    others = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    if state := {key: value for key, value in packed["state"].items() if key not in indices}:
        others["state"] = state
    return others


def _quantizes(optimizer: Any) -> bool:
    """torchao's optimizers decide for each shard whether to, and its state cannot be cut then."""
    return hasattr(layers(optimizer)[-1], "_subclass_zeros")


def _by_name(
    optimizer: Any, parameter: torch.Tensor, state: Any, names: ParameterNames
) -> dict[str, Any]:
    if flat := names.flat(parameter):
        spans, shape = flat
        return {
            span.name: {
                key: span.pieces(value)
                if key != "step" and torch.is_tensor(value) and tuple(value.shape) == shape
                else value
                for key, value in state.items()
            }
            for span in spans
            if span.length
        }
    if wrappers.is_dtensor(parameter) and _quantizes(optimizer):
        state = {
            key: ByShard(one) if wrappers.is_dtensor(one) else one for key, one in state.items()
        }
    return {names.of(parameter)[0]: state}


def state_of(optimizers: Sequence[Any], names: ParameterNames) -> dict[str, Any]:
    state: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    others: dict[str, Any] = {}
    seen: set[str] = set()
    for optimizer in optimizers:
        packed = state_dict_of(optimizer)
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        by_rank = _quantizes(optimizer) and any(map(names.flat, parameters))
        if by_rank or not has_usual_form(packed):
            packed = PerRank(packed) if by_rank else packed
            packed = {"state": {}, "param_groups": optimizer.param_groups, WHOLE: packed}
        if rest := _others(packed):
            others[others_label(optimizer, names)] = Flagged(rest, abi.VIEW_COPY)
        each = zip(
            packed["param_groups"], optimizer.param_groups, names.by_group(optimizer), strict=True
        )
        for position, (group, live, own) in enumerate(each):
            if twice := seen.intersection(own):
                raise InvalidArgument(f"several optimizers train {list_some(sorted(twice))}")
            seen.update(own)
            for index, parameter in zip(group["params"], live["params"], strict=True):
                if index in packed["state"]:
                    state |= _by_name(optimizer, parameter, packed["state"][index], names)
            if own:
                settings = {key: value for key, value in group.items() if key != "param_names"}
                settings |= {"params": own, CLASS: type(layers(optimizer)[-1]).__name__}
                settings[POSITION] = Flagged(position, abi.VIEW_MAY_DIFFER)
                settings[GROUPS] = Flagged(len(optimizer.param_groups), abi.VIEW_MAY_DIFFER)
                groups[_label(own)] = Flagged(settings, abi.VIEW_COPY)
    return {"state": state, "param_groups": groups, "others": others}
