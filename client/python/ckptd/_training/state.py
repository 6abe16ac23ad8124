"""A training job's models, optimizers, `extra` and random generators, as one state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .._errors import InvalidArgument, InvalidType, Mismatch, list_some, quote
from .._group import Group
from .._leaves import tensors
from .._native import abi
from .._native.report import Report
from .._state.flatten import FlatState, Tree
from .._state.markers import Flagged, PerRank
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import Node, StoredState
from . import optimizers, rng, weights
from .extras import Extra, ExtraRestorer
from .layout import Parts, find_parts
from .module_restorer import Apply, ModuleRestorer, unset_buffers
from .modules import module_state, weight_names
from .names import also_unwrapped, by_name
from .optimizer_layers import is_optimizer
from .optimizer_restorer import OptimizerRestorer
from .parameters import ParameterNames
from .rank_buffers import RankBuffers, StoredRankBuffers
from .stateful import state_dict_if_any, state_dict_of

Edit = Callable[[dict[str, Any]], dict[str, Any]]  # From the model's state dict to what is stored.


def _listed(given: Any, fits: Callable[[object], bool], what: str, kind: str) -> list[Any]:
    items = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not fits(item):
            raise InvalidType(f"{what} must be {kind} or a list of them, not {type(item).__name__}")
    return list(items)


def _bare(value: object) -> object:
    return value.value if isinstance(value, Flagged) else value


def _edited(state: dict[str, Any], edit: Edit) -> dict[str, Any]:
    """No optimizer's step guards what the edit has put there, so that is copied."""
    return {
        name: state[name]
        if name in state and _bare(state[name]) is value
        else Flagged(value, abi.VIEW_COPY | abi.VIEW_MAY_DIFFER)
        for name, value in edit({name: _bare(value) for name, value in state.items()}).items()
    }


class _Trial(FlatState):
    """A resume or the first step will give data to the tensors that have none yet."""

    def add_leaf(self, value: Any, path: str, flags: int, depth: int) -> Tree:
        return super().add_leaf(None if tensors.has_no_data(value) else value, path, flags, depth)


class Restored(NamedTuple):
    report: Report
    left_alone: list[str]  # By a documented rule, and so no mismatch.
    left_on_meta: list[str]  # Buffers that no state dict has.


class TrainingState:
    """The arguments are those of `ckptd.torch.Checkpointer`.

    Args:
        optional: says of a name in the model's state whether a checkpoint may lack it.
    """

    def __init__(
        self,
        model: Module | Iterable[Module] | None,
        optimizer: object,
        extra: MutableMapping[str, Any] | None,
        optional: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._optional = optional
        self._models: list[Module] = _listed(
            model, lambda one: isinstance(one, Module), "model", "a Module"
        )
        self.optimizers = _listed(optimizer, is_optimizer, "optimizer", "an Optimizer")
        self._extra = Extra(extra)
        self._unset = {one for _, module in self._modules() for one in unset_buffers(module)}
        self._buffers = RankBuffers([], Group(None))
        self._named: tuple[object, ParameterNames] = None, ParameterNames([], [])

    def check(self, group: Group, warn: bool = False) -> None:
        """Collective. Raises now what the first save would raise hours later."""
        with group.together():
            _Trial().add(self.collect(functools.partial(state_dict_if_any, warn=warn)))
        self._buffers = RankBuffers(self._modules(), group)

    def collect(
        self, object_state: Callable[[Any, str], Any] = state_dict_of, edit: Edit | None = None
    ) -> dict[str, Any]:
        """The state to save, which refers to the job's own memory."""
        models: dict[str, Any] = {}
        for model in self._models:
            for name, value in module_state(model, in_place=True).items():
                other = models.setdefault(name, value)
                if other is not value and _bare(other) is not _bare(value):
                    raise InvalidArgument(
                        f"several models have {quote(name)}; give them as one ModuleDict"
                    )
        if edit:
            models = _edited(models, edit)
        buffers: dict[str, Any] = {}
        self._buffers.take("model", models, buffers)

        def extra_module(path: str, module: Module) -> dict[str, Any]:
            state = module_state(module, in_place=False)
            self._buffers.take(path, state, buffers)
            return state

        extra = self._extra.collect(extra_module, object_state)
        # Walking the modules again would be a good part of the call.
        known = [(name, id(one)) for name, one in models.items() if not isinstance(one, Flagged)]
        known += [
            ("", len(group["params"])) for one in self.optimizers for group in one.param_groups
        ]
        if known != self._named[0]:
            self._named = known, self._names()
        return {
            "model": models,
            "optimizer": optimizers.state_of(self.optimizers, self._named[1]),
            "extra": Flagged(extra, abi.VIEW_COPY),
            "rng": PerRank(rng.get_state(), on_resize="keep"),
            **self._buffers.part(buffers),
        }

    def restore(
        self, stored: StoredState, group: Group, strict: bool, others: Collection[str] = ()
    ) -> Restored:
        """Collective. `others` are parts at the checkpoint's top that are the caller's business."""
        parts = find_parts(stored.root)
        if "model" not in others:
            self._require_some(stored, parts, group)
        with self._writable():
            return self._restore(stored, parts, group, strict, others)

    def restore_weights(
        self, stored: StoredState, group: Group, strict: bool, selection: weights.Selection
    ) -> Restored:
        """Collective. Takes only the weights."""
        with self._writable():
            report, skipped, on_meta = weights.load_weights(
                self._models, stored, group, strict, selection
            )
        extra = [join("extra", segment(key, self._extra.dict)) for key in self._extra.dict]
        return Restored(
            report, [*skipped, *["optimizer"] * bool(self.optimizers), *extra, "rng"], on_meta
        )

    def _restore(
        self, stored: StoredState, parts: Parts, group: Group, strict: bool, others: Collection[str]
    ) -> Restored:
        tops = {name: node for name, node in stored.root.children.items() if name not in others}
        plan = RestorePlan(stored, dataclasses.replace(stored.root, children=tops))
        modules = ModuleRestorer(plan, once_unset=self._unset)
        buffers = StoredRankBuffers(plan, None if parts.foreign else tops.get("buffers"))

        def plan_module(path: str, module: Module, node: Node | None) -> Apply:
            nodes = also_unwrapped(by_name(node)) if parts.foreign else by_name(node)

            def missing(name: str, value: Any) -> None:
                if path != "model" or not self._optional(name):
                    plan.missing(value, join(path, segment(name)))

            return modules.plan(module, path, buffers.preferred(path, nodes), missing)

        extra, optimizer = ExtraRestorer(plan, self._extra, plan_module, parts.foreign), None
        (any_optimizers,) = group.any_of([bool(self.optimizers)])
        with group.together():
            plan.open_pickles()
            models = [] if "model" in others else self._models
            steps = [plan_module("model", one, parts.model) for one in models]
            last = [] if "extra" in others else [extra.plan(parts.extra)]
            if any_optimizers:
                optimizer = OptimizerRestorer(
                    plan, parts.optimizer, self.optimizers, self._names(), modules.stand_in
                )
                steps += [optimizer.plan(one) for one in self.optimizers]
            steps += last
            if "rng" not in others:
                steps.append(rng.plan_restore(plan, tops.get("rng")))
        if optimizer:
            optimizer.groups.note_untrained(group)
        advice = "" if others else "; to go on without those, pass strict=False"
        report = plan.carry_out(group, strict, advice)
        dropped = extra.objects.dropped
        with group.together():
            for step in steps:
                step()
            if strict and dropped:
                raise Mismatch(
                    f"load_state_dict did not take {list_some(dropped)}; the rest of the state has "
                    "been restored"
                )
        report = dataclasses.replace(report, unread=report.unread + dropped)
        return Restored(report, plan.left_alone, modules.left_on_meta)

    def _writable(self) -> contextlib.AbstractContextManager[object]:
        """Only a model that was made in inference mode is restored in it."""
        ordinary = (
            one
            for model in self._models
            for one in model.parameters()
            if type(one) in tensors.ORDINARY
        )
        return torch.inference_mode(any(one.is_inference() for one in ordinary))

    def _modules(self) -> list[tuple[str, Module]]:
        extra = [(path, item) for path, item in self._extra.items() if isinstance(item, Module)]
        return [("model", model) for model in self._models] + extra

    def _names(self) -> ParameterNames:
        return ParameterNames(self._models, self._extra.items())

    def _require_some(self, stored: StoredState, parts: Parts, group: Group) -> None:
        """Some rank must find a weight, or if there is no model, a part of `extra`."""
        each = (
            ("model", "the weights", parts.model, weight_names(self._models)),
            ("extra", "extra", parts.extra, [str(key) for key in self._extra.dict]),
        )
        for top, what, node, names in each:
            theirs = also_unwrapped(by_name(node)) if parts.foreign else by_name(node)
            any_wanted, any_found = group.any_of([bool(names), not theirs.keys().isdisjoint(names)])
            if any_found:
                return
            if any_wanted:
                paths = [child.path for child in (node or stored.root).children.values()]
                raise Mismatch(
                    f"the checkpoint has none of {what}: it lacks "
                    f"{list_some([join(top, segment(name)) for name in names])}, and has "
                    f"{list_some(paths) or 'nothing'}"
                    + ("; give a pushed model as weights= of a new run" if stored.pushed else "")
                )
