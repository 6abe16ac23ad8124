"""Between the parts of a training checkpoint and the dicts that PyTorch and Lightning write."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np
import torch

from .._training.layout import without_paths
from .._training.optimizers import CLASS, GROUPS, POSITION, WHOLE

# Lists the keys that an export has added for the reader's sake. An import drops them again.
_ADDED = "ckptd_added"
_GROUP_COUNTS = "ckptd_group_counts"  # Of the optimizers that an import of Lightning's has joined.
_LIGHTNING_VERSION = "pytorch-lightning_version"


def _optimizer(labelled: dict[str, Any], stored: dict[str, Any], by_name: bool) -> Any:
    """One optimizer's state dict, from its groups by their labels."""
    others = dict(stored["others"].get(next(iter(labelled)), {}))
    if WHOLE in others:
        return others[WHOLE]
    first = next(iter(labelled.values()))
    places = {group.get(POSITION, at): group for at, group in enumerate(labelled.values())}
    groups, state, count = [], others.pop("state", {}), 0
    for position in range(max(first.get(GROUPS, 0), max(places) + 1)):
        group = places.get(position, first | {"params": []})
        keys = [name if by_name else count + at for at, name in enumerate(group["params"])]
        count += len(keys)
        for key, name in zip(keys, group["params"], strict=True):
            if name in stored["state"]:
                state[key] = stored["state"][name]
        settings = {key: one for key, one in group.items() if key not in (CLASS, POSITION, GROUPS)}
        groups.append(settings | {"params": keys})
    return {"state": state, "param_groups": groups, **others}


def _optimizers(stored: dict[str, Any], by_name: bool) -> list[Any]:
    """The next optimizer begins where the positions of the groups start over."""
    if "others" not in stored:  # It was imported.
        return [stored]
    each: list[dict[str, Any]] = []
    last = None
    for label, group in stored["param_groups"].items():
        position = group.get(POSITION)
        if not each or (position is not None and last is not None and position <= last):
            each.append({})
        each[-1][label], last = group, position
    return [_optimizer(labelled, stored, by_name) for labelled in each]


def _generators(items: list[Any]) -> dict[str, Any]:
    """Each as its `set_state` takes it."""

    def tensor(data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def lists(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: lists(one) for key, one in part.items()}
        return np.frombuffer(part[1], part[0]).tolist() if isinstance(part, tuple) else part

    state = dict(items)
    version, words, gauss = state["python"]
    result = {
        "python": (version, tuple(np.frombuffer(words, "<u4").tolist()), gauss),
        "numpy": lists(state["numpy"]),
        "cpu": tensor(state["cpu"]),
    }
    return result | ({"cuda": tensor(state["cuda"][state["gpu"]])} if "cuda" in state else {})


def _joined(optimizers: list[Any]) -> dict[str, Any]:
    """Several state dicts as one, whose groups follow each other."""
    state, groups, first = dict[Any, Any](), [], 0
    for one in optimizers:

        def moved(key: Any, first: int = first) -> Any:
            return key + first if isinstance(key, int) else key

        state |= {moved(key): value for key, value in one["state"].items()}
        for group in one["param_groups"]:
            groups.append(group | {"params": list(map(moved, group["params"]))})
            first += len(group["params"])
    return {"state": state, "param_groups": groups}


def _parted(joined: dict[str, Any], counts: list[int]) -> list[Any]:
    """Undoes `_joined`. The numbers of an optimizer's parameters need not start at 0."""
    groups, optimizers = iter(joined["param_groups"]), []
    for count in counts:
        own = list(itertools.islice(groups, count))
        keys = [key for group in own for key in group["params"] if key in joined["state"]]
        optimizers.append(
            {"state": {key: joined["state"][key] for key in keys}, "param_groups": own}
        )
    return optimizers


def to_file(parts: dict[str, Any], step: int, by_name: bool) -> dict[str, Any]:
    """From what a Checkpointer or a trainer has saved. DCP knows parameters by name."""
    result = {"model": parts["model"]}
    optimizers = _optimizers(parts["optimizer"], by_name) if "optimizer" in parts else []
    if counts := parts.get("lightning", {}).pop(_GROUP_COUNTS, None):
        optimizers = _parted(optimizers[0], counts)
    if optimizers:
        several = _joined(optimizers) if by_name else optimizers
        result["optimizer"] = optimizers[0] if len(optimizers) == 1 else several
    extra = parts.get("extra", {})
    if "trainer" in parts:
        extra = extra.pop("user", {}) | extra
    for key, value in extra.items():
        result[f"extra_{key}" if key in ("model", "optimizer") else key] = value
    added: dict[str, Any] = {"step": step}
    if "rng" in parts:
        added["rng"] = _generators(parts["rng"])
    if "trainer" in parts:
        added |= {"trainer_state": json.loads(parts["trainer"]), "files": parts["files"]}
    added = {key: value for key, value in added.items() if key not in result}
    if "lightning" in parts and not by_name:  # So that it is Lightning's own file too.
        added |= {key: result.pop(key) for key in result.keys() & {"model", "optimizer"}}
        result |= without_paths(parts["lightning"]) | {"state_dict": parts["model"]}
        result |= {"optimizer_states": optimizers} if optimizers else {}
    elif "lightning" in parts:
        added["lightning"] = parts["lightning"]
    return result | added | {_ADDED: json.dumps(list(added))}


def from_file(state: dict[Any, Any]) -> tuple[dict[Any, Any], int | None]:
    """What to store, and the step if the file names one."""
    named = (state.get(key) for key in ("global_step", "step"))
    step = next((one for one in named if type(one) is int and one >= 0), None)
    added = [_ADDED, *json.loads(state[_ADDED])] if _ADDED in state else []
    state = {key: value for key, value in state.items() if key not in added}
    if _LIGHTNING_VERSION in state and "state_dict" in state:
        parts = {"model": state.pop("state_dict")}
        if optimizers := state.pop("optimizer_states", None):
            parts["optimizer"] = optimizers[0] if len(optimizers) == 1 else _joined(optimizers)
            state[_GROUP_COUNTS] = [len(one["param_groups"]) for one in optimizers]
        return parts | {"lightning": state}, step
    if isinstance(several := state.get("optimizer"), list) and added:
        state["optimizer"] = _joined(several)
    bare = all(
        torch.is_tensor(one) or str(key).endswith("_extra_state") for key, one in state.items()
    )
    return ({"model": state} if bare else state), step
