"""Restoring a module, which may be new, lazy, on the meta device or just evaluated."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import Module

from .._errors import Mismatch, explained, list_some
from .._leaves import tensors, wrappers
from .._state.load_plan import Deferred, ready
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import Node
from . import fsdp1
from .modules import is_weight, state_dict_of
from .names import dotted, plain_name

Apply = Callable[[], object]  # Hands restored values to their owner, after the transfer.
# Plans to fill one entry's memory, as RestorePlan.fill does.
Filler = Callable[[Any, Node], Deferred | None]


def _loads_its_own_way(module: Module) -> bool:
    own = type(module)._load_from_state_dict
    stock = (Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    return own not in stock or any(
        not getattr(hook, "__module__", "").startswith("torch.distributed.")
        for hook in module._load_state_dict_pre_hooks.values()
    )


def _device_for(target: Any, node: Node) -> Any:
    """For a tensor that is on the meta device."""
    if wrappers.is_dtensor(target):
        return target.device_mesh.device_type
    saved = next((leaf.info["device"] for leaf in node.leaves() if "device" in leaf.info), "cpu")
    return saved if torch.cuda.is_available() else "cpu"


def unset_buffers(model: Module) -> list[tuple[Module, str]]:
    return [
        (module, name)
        for module in model.modules()
        for name, value in module._buffers.items()
        if value is None
    ]


def _materialize(model: Module, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each stays the same object, since optimizers and tied modules refer to it."""
    recurrent: list[Any] = [one for one in model.modules() if isinstance(one, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []  # A tensor that has weak references cannot be swapped.
    for meta, filled in pairs:
        if isinstance(meta, torch.nn.Parameter):
            filled = torch.nn.Parameter(filled, meta.requires_grad)
            if type(meta) in tensors.ORDINARY:
                vars(filled).update(vars(meta))
        torch.utils.swap_tensors(meta, filled)
    for module in recurrent:
        module._init_flat_weights()


class ModuleRestorer:
    """Plans the modules of one restore.

    Args:
        cast: for a warm start, fills an entry whatever its dtype.
        once_unset: buffers that were None before training, and so may be again at an early step.
    """

    def __init__(
        self,
        plan: RestorePlan,
        cast: Filler | None = None,
        once_unset: Collection[tuple[Module, str]] = (),
    ) -> None:
        self._plan, self._cast, self._once_unset = plan, cast, once_unset
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.left_on_meta: list[str] = []

    def stand_in(self, parameter: torch.Tensor) -> torch.Tensor:
        """What a parameter on the meta device will have become, or any other itself."""
        return self._stand_ins.get(id(parameter), (parameter, parameter))[1]

    def plan(
        self,
        model: Module,
        path: str,
        nodes: dict[str, Node],
        missing: Callable[[str, Any], object],
    ) -> Apply:
        """`nodes` is by plain name. `missing` is told of each entry that has none."""
        fsdp1.reshard(model)
        state = state_dict_of(model)
        owners = {
            plain_name(model, dotted(prefix, "_"))[:-2]: (prefix, module)
            for prefix, module in model.named_modules(remove_duplicate=False)
        }
        values: dict[str, Deferred] = {}
        sets: list[Apply] = []
        keys = {plain_name(model, key): key for key in state}
        for name in keys | nodes:
            place, _, leaf = name.rpartition(".")
            prefix, owner = owners.get(place, ("", None))
            key, node = keys.get(name) or _key_for(prefix, leaf), nodes.get(name)
            if node is None and owner and (owner, leaf) in self._once_unset:
                sets.append(functools.partial(_set_buffer, owner, leaf, ready(None)))
                del state[key]
            elif node is None:
                missing(name, state[key])
            elif owner and self._takes_new_buffer(owner, leaf, state.get(key), node):
                value = self._plan.load(node, None, state.get(key, next(owner.parameters(), None)))
                values[key] = value = functools.cache(value)
                sets.append(functools.partial(_set_buffer, owner, leaf, value))
            elif name in keys:
                if change := self._plan_entry(name, state[key], node, owner):
                    values[key] = change
            elif owner and _loads_its_own_way(owner):
                values[key] = self._plan.load(node, None)
        self._note_meta_buffers(model, path, keys)

        def apply() -> None:
            for step in sets:
                step()
            self._load(model, state, values, owners)

        return apply

    def _takes_new_buffer(self, owner: Module, leaf: str, value: Any, node: Node) -> bool:
        """If a forward pass has set it, sized it or cast it, or if it cannot be written."""
        if leaf not in owner._buffers or leaf in owner._non_persistent_buffers_set:
            return False
        if value is None or node.kind != "torch" or wrappers.is_dtensor(value):
            return value is None and node.kind == "torch"
        if torch.nn.parameter.is_lazy(value):
            return False
        frozen = value.is_inference() and not torch.is_inference_mode_enabled()
        same = tuple(value.shape) == node.shape
        recast = not self._cast and tensors.short_name(value.dtype) != node.info["dtype"]
        return ((frozen or recast) and same) or (value.numel() == 0 and not same)

    def _plan_entry(
        self, name: str, value: Any, node: Node, owner: Module | None
    ) -> Deferred | None:
        if name.rpartition(".")[2] == "_extra_state":
            return self._plan.load(node, None, value)
        if isinstance(value, torch.Tensor) and node.kind == "torch":
            if torch.nn.parameter.is_lazy(value):  # Its module's hook gives it the shape.
                return self._plan.load(
                    node, _device_for(value, node) if value.is_meta else value.device
                )
            custom = (
                owner is not None and _loads_its_own_way(owner) and not wrappers.is_dtensor(value)
            )
            if custom and tuple(value.shape) != node.shape:
                return self._plan.load(node, None, value)
        if tensors.has_no_data(value):
            if id(value) not in self._stand_ins:
                filled = torch.empty_like(
                    value, device=_device_for(value, node), requires_grad=False
                )
                self._stand_ins[id(value)] = value, filled
            value = self.stand_in(value)
        return self._cast(value, node) if self._cast else self._plan.fill(value, node, node.path)

    def _note_meta_buffers(self, model: Module, path: str, keys: dict[str, str]) -> None:
        for name, buffer in model.named_buffers():
            if buffer.is_meta and (name := plain_name(model, name)) not in keys:
                self.left_on_meta.append(join(path, segment(name)))

    def _load(
        self,
        model: Module,
        state: dict[str, Any],
        values: dict[str, Deferred],
        owners: dict[str, tuple[str, Module]],
    ) -> None:
        changes = {key: value() for key, value in values.items()}
        remedy = "make the model as the job that saved did. It has been partly restored"
        with explained(Mismatch, f"restoring the {type(model).__name__}", remedy):
            pairs = (self._stand_ins.pop(id(one), None) for one in state.values())
            if on_meta := list(filter(None, pairs)):
                _materialize(model, on_meta)
            for key, value in state.items():
                if is_weight(value) and key not in changes:
                    wrappers.drop_caches(value)
            if fsdp1.is_used(model):
                _load_by_module(changes, owners)
                return
            for key, value in list(state.items()):
                if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                    state[key] = value.detach()
            state.update(changes)
            # For hooks, and for entries that were only copies. A state dict may leave weights out.
            relaxed = "strict" in inspect.signature(model.load_state_dict).parameters
            result = (
                model.load_state_dict(state, strict=False)
                if relaxed
                else model.load_state_dict(state)
            )
        if refused := [key for key in getattr(result, "unexpected_keys", ()) if key in changes]:
            raise Mismatch(f"load_state_dict did not take {list_some(refused)}; {remedy}")


def _key_for(prefix: str, leaf: str) -> str:
    """A state dict's key for an entry that it lacks. This wrapper leaves itself out of those."""
    return dotted(prefix, leaf).replace("_checkpoint_wrapped_module.", "")


def _set_buffer(owner: Module, leaf: str, value: Deferred) -> None:
    owner._buffers[leaf] = value()


def _load_by_module(changes: dict[str, Any], owners: dict[str, tuple[str, Module]]) -> None:
    """FullyShardedDataParallel's own load_state_dict would gather the parameters."""
    for name, value in changes.items():
        place, _, leaf = name.replace("_fsdp_wrapped_module.", "").rpartition(".")
        if leaf == "_extra_state":
            owners[place][1].set_extra_state(value)
        else:
            setattr(owners[place][1], leaf, value)
