"""A training job's models, optimizers, `extra` and random generators, as one state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from .._errors import InvalidArgument, Mismatch, list_some, quote
from .._group import Group
from .._native import abi
from .._native.report import Report
from .._state.markers import Flagged, PerRank
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import StoredState
from . import extras, optimizers, pushed, rng
from .modules import module_state, plain_name, plan_module, weight_names

T = TypeVar("T")


def _listed(given: T | Iterable[T] | None, kind: type, what: str) -> list[T]:
    items: Any = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"{what} must be a {kind.__name__} or a list of them, not {type(item).__name__}"
            )
    return list(items)


def _bare(value: object) -> object:
    return value.value if isinstance(value, Flagged) else value


class Restored(NamedTuple):
    report: Report
    left_alone: list[str]  # By a documented rule, and so no mismatch.


class TrainingState:
    """The arguments are those of `ckptd.torch.Checkpointer`."""

    def __init__(
        self,
        model: Module | Iterable[Module] | None,
        optimizer: Optimizer | Iterable[Optimizer] | None,
        extra: MutableMapping[str, Any] | None,
    ) -> None:
        self._models: list[Module] = _listed(model, Module, "model")
        self.optimizers: list[Optimizer] = _listed(optimizer, Optimizer, "optimizer")
        self._extra = {} if extra is None else extra
        for key, item in self._extra.items():
            if isinstance(item, Optimizer):
                raise InvalidArgument(f"extra has the optimizer {key!r}; give it in optimizer=")
        self._named: tuple[object, dict[int, str]] = None, {}

    def check(self) -> None:
        """Raises if an optimizer has a parameter that no model has."""
        optimizers.check_parameters(self.optimizers, self._names())

    def collect(self) -> dict[str, Any]:
        """The state to save, which refers to the job's own memory."""
        models: dict[str, Any] = {}
        for model in self._models:
            for name, value in module_state(model, in_place=True).items():
                other = models.setdefault(name, value)
                if other is not value and _bare(other) is not _bare(value):
                    raise InvalidArgument(
                        f"several models have {quote(name)}; give them as one ModuleDict"
                    )
        # Walking the modules again would be a good part of the call.
        known = [(name, id(one)) for name, one in models.items() if not isinstance(one, Flagged)]
        if known != self._named[0]:
            self._named = known, self._names()
        extra = {key: extras.state_of(item) for key, item in self._extra.items()}
        return {
            "model": models,
            "optimizer": optimizers.state_of(self.optimizers, self._named[1]),
            "extra": Flagged(extra, abi.VIEW_COPY),
            "rng": PerRank(rng.get_state(), on_resize="keep"),
        }

    def restore(self, stored: StoredState, group: Group, strict: bool) -> Restored:
        """Collective."""
        parts = stored.root.children
        plan = RestorePlan(stored, stored.root, pickles_as_bytes=False)
        self._require_some(stored, group)
        extra, optimizer = extras.ExtraRestorer(plan), None
        (any_optimizers,) = group.any_of([bool(self.optimizers)])
        with group.together():
            steps = [plan_module(plan, one, parts.get("model"), "model") for one in self._models]
            if any_optimizers:
                optimizer = optimizers.OptimizerRestorer(plan, stored)
                steps += [optimizer.plan(one, self._names()) for one in self.optimizers]
            steps += extra.plan(self._extra, parts.get("extra"))
            steps.append(rng.plan_restore(plan, parts.get("rng")))
        if optimizer:
            optimizer.note_untrained(group)
        report = plan.carry_out(group, strict)
        with group.together():
            for step in steps:
                step()
            if strict and extra.dropped:
                raise Mismatch(
                    f"load_state_dict did not take {list_some(extra.dropped)}; the rest of the "
                    "state has been restored"
                )
        report = dataclasses.replace(report, unread=report.unread + extra.dropped)
        return Restored(report, plan.left_alone)

    def restore_pushed(self, stored: StoredState, group: Group, strict: bool) -> Restored:
        """Collective. Takes only the weights, from a model that `ckpt push` stored."""
        report = pushed.load_weights(self._models, stored, group, strict)
        extra = [join("extra", segment(key, self._extra)) for key in self._extra]
        return Restored(report, ["optimizer"] * bool(self.optimizers) + extra + ["rng"])

    def _names(self) -> dict[int, str]:
        return {
            id(parameter): plain_name(model, name)
            for model in self._models
            for name, parameter in model.named_parameters()
        }

    def _require_some(self, stored: StoredState, group: Group) -> None:
        """Some rank must find a weight, or if there is no model, a part of `extra`."""
        weights = [segment(name) for name in weight_names(self._models)]
        extra = [segment(key, self._extra) for key in self._extra]
        for top, what, names in (("model", "the weights", weights), ("extra", "extra", extra)):
            node = stored.root.children.get(top)
            found = node is not None and not node.children.keys().isdisjoint(names)
            any_wanted, any_found = group.any_of([bool(names), found])
            if any_found:
                return
            if any_wanted:
                theirs = [child.path for child in (node or stored.root).children.values()]
                raise Mismatch(
                    f"the checkpoint has none of {what}: it lacks "
                    f"{list_some([join(top, name) for name in names])}, and has "
                    f"{list_some(theirs) or 'nothing'}"
                    + ("; give a pushed model as init= of a new run" if stored.pushed else "")
                )
