"""Matching an optimizer's parameter groups with the stored ones."""

from __future__ import annotations

from typing import Any

from .._errors import Mismatch, list_some, quote
from .._group import Group
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .optimizer_layers import class_names, layers
from .optimizers import CLASS, GROUPS, POSITION


def _comparable(settings: dict[str, Any]) -> str:
    return repr({**settings, "params": 0, "param_names": 0, POSITION: 0, GROUPS: 0})


def _regrouped(one: str, other: str, how: str) -> Mismatch:
    return Mismatch(
        f"the optimizer's groups are not as they were saved: {quote(one)} and {quote(other)} "
        f"{how}; resume with the saved groups, or with no optimizer and strict=False"
    )


class StoredGroups:
    def __init__(self, plan: RestorePlan, groups: list[dict[str, Any]]) -> None:
        self._plan = plan
        # By parameter.
        self._settings = {name: group for group in groups for name in group["params"]}
        self._trained: set[str] = set()
        # By the id of a stored group: a parameter of it, and that one's optimizer and group now.
        self._takers: dict[int, tuple[str, Any, dict[str, Any]]] = {}

    def settings_for(self, optimizer: Any, names: list[list[str]]) -> list[dict[str, Any]]:
        """For each of its groups, whose parameters have these names."""
        self._check_groups(optimizer, names)
        pairs = zip(optimizer.param_groups, names, strict=True)
        return [self._settings_of(optimizer, group, members) for group, members in pairs]

    def note_untrained(self, group: Group) -> None:
        """Collective. Tells the plan of saved parameters that no rank's optimizer has now."""
        trained = group.any_of([name in self._trained for name in self._settings])
        for name, by_any in zip(self._settings, trained, strict=True):
            if not by_any:
                self._plan.unused(join("optimizer/param_groups", segment(name)))

    def _check_groups(self, optimizer: Any, names: list[list[str]]) -> None:
        """A pipeline that is cut anew splits and joins groups too, but only across optimizers."""
        earlier: tuple[int, str] | None = None  # Of the last group: its stored position, a name.
        for group, members in zip(optimizer.param_groups, names, strict=True):
            known = [name for name in members if name in self._settings]
            self._trained.update(known)
            sources = {id(self._settings[name]): name for name in reversed(known)}
            for source, name in sources.items():
                other, its_optimizer, its_group = self._takers.setdefault(
                    source, (name, optimizer, group)
                )
                if its_group is not group and (
                    its_optimizer is optimizer or _comparable(its_group) != _comparable(group)
                ):
                    raise _regrouped(other, name, "were in one group, and are now in two")
                ours, first = self._settings[name], self._settings[known[0]]
                if ours.get(POSITION) != first.get(POSITION) or (
                    _comparable(ours) != _comparable(first)
                ):
                    raise _regrouped(known[0], name, "were in two groups, and are now in one")
            if known and (position := self._settings[known[0]].get(POSITION)) is not None:
                if earlier and position < earlier[0]:  # A scheduler knows groups by their order.
                    raise _regrouped(earlier[1], known[0], "are in groups that have changed places")
                earlier = position, known[0]

    def _settings_of(
        self, optimizer: Any, group: dict[str, Any], members: list[str]
    ) -> dict[str, Any]:
        known = []
        for name in members:
            if name in self._settings:
                known.append(name)
            else:
                self._plan.missing(None, join("optimizer/param_groups", segment(name)))
        if not known:
            return group
        first = self._settings[known[0]]
        settings = {**first, **{key: group[key] for key in group.keys() & {"param_names"}}}
        settings.pop(POSITION, None)
        settings.pop(GROUPS, None)
        stored = settings.pop(CLASS, None)
        lacking = list_some(sorted(layers(optimizer)[-1].defaults.keys() - settings.keys()))
        # Another program's checkpoint does not name the class.
        if lacking if stored is None else stored not in class_names(optimizer):
            ours = type(layers(optimizer)[-1]).__name__
            why = f"which lacks {ours}'s {lacking}" if lacking else f"and is now by {ours}"
            raise Mismatch(f"{quote(known[0])} was trained by {stored or 'an optimizer'}, {why}")
        return settings
