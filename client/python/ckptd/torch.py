"""Checkpoints for a PyTorch training loop.

with ckptd.torch.Checkpointer(url, model=model, optimizer=opt, extra={"sched": sched}) as ckpt:
    for step in range(ckpt.resume() + 1, steps + 1):
        train_step()
        if step % 100 == 0:
            ckpt.save(step)
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from . import _abi, _optimizers, _rng
from ._credentials import File
from ._errors import InvalidArgument, Mismatch, NotFound, quote
from ._flatten import Flagged, PerRank
from ._group import WORLD, Group
from ._native import Report
from ._paths import join, segment
from ._restore import Later, Plan
from ._run import Run, Settings, open_over, split_step
from ._save import Save
from ._stored import Node, Stored

__all__ = ["Checkpointer"]

T = TypeVar("T")
_Apply = Callable[[], object]  # Hands restored values to their owner, after the transfer.

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def _listed(given: T | Iterable[T] | None, kind: type, what: str) -> list[T]:
    items: Any = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"{what} must be a {kind.__name__} or a list of them, not {type(item).__name__}"
            )
    return list(items)


def _plain_name(model: Module, name: str) -> str:
    """Drops what wrappers add to a name, and keeps a submodule that is just called "module"."""
    if "module." not in name and "_orig_mod." not in name:
        return name
    kept = []
    inner: Any = model
    for part in name.split("."):
        while part not in _WRAPPERS and (
            wrapped := [w for w in _WRAPPERS if w in getattr(inner, "_modules", ())]
        ):
            inner = inner._modules[wrapped[0]]
        if part not in _WRAPPERS and not (part == "module" and isinstance(inner, _PARALLEL)):
            kept.append(part)
        inner = getattr(inner, part, None)
    return ".".join(kept)


def _module_state(model: Module, in_place: bool) -> dict[str, Any]:
    """Buffers change in the forward pass, and differ between ranks."""
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.nn.Parameter):
            value = Flagged(value, _abi.COPY | _abi.MAY_DIFFER)
        elif not in_place:
            value = Flagged(value, _abi.COPY)
        state[_plain_name(model, name)] = value
    return state


def _bare(value: object) -> object:
    return value.value if isinstance(value, Flagged) else value


def _plan_module(plan: Plan, model: Module, node: Node | None, path: str) -> _Apply:
    state = model.state_dict()
    values: dict[str, Later | None] = {}
    for name, current in state.items():
        part = segment(_plain_name(model, name))
        child = node.children.get(part) if node else None
        if child and name.rpartition(".")[2] == "_extra_state":
            values[name] = plan.load(child, None, current)
        else:
            values[name] = plan.fill(current, child, join(path, part))

    def apply() -> None:
        state.update({name: value() for name, value in values.items() if value})
        model.load_state_dict(state)  # For hooks, and for entries that were only copies.

    return apply


def _extra_state(item: Any) -> Any:
    if isinstance(item, PerRank):
        return PerRank(_extra_state(item.value), item.on_resize)
    if isinstance(item, Module):
        return _module_state(item, in_place=False)
    if isinstance(item, torch.Generator):
        return item.get_state()
    return item.state_dict() if hasattr(item, "load_state_dict") else item


def _plan_extra(plan: Plan, holder: Any, key: Any, node: Node | None, path: str) -> _Apply:
    item = holder[key]
    if node is None:
        plan.missing(None, path)
        return lambda: None
    if isinstance(item, PerRank) != (node.kind == "per_rank"):
        marked, unmarked = (
            ("state", "checkpoint") if isinstance(item, PerRank) else ("checkpoint", "state")
        )
        raise Mismatch(f"{quote(path)} is per-rank in the {marked}, and not in the {unmarked}")
    if isinstance(item, PerRank):
        own = plan.own(node, item.on_resize)
        if own is None and plan.resized:
            return lambda: None
        return _plan_extra(plan, vars(item), "value", own, path)
    if isinstance(item, Module):
        return _plan_module(plan, item, node, path)
    if isinstance(item, torch.Generator):
        generator = plan.load(node, "cpu")
        return lambda: item.set_state(generator())
    if hasattr(item, "load_state_dict"):
        state = plan.load(node, None, item.state_dict())
        return lambda: item.load_state_dict(state())
    change = plan.fill(item, node, path)
    return functools.partial(_assign, holder, key, change)


def _assign(holder: Any, key: Any, value: Later | None) -> None:
    if value:
        holder[key] = value()


class Checkpointer:
    """Saves and resumes a model, its optimizer, each rank's random generators, and `extra`.

    Collective over `group`. It works alone, and under DDP, FSDP2 and tensor parallelism.

    Args:
        model: a module, or for a pipeline this rank's list of them.
        optimizer: likewise. Its step waits until a save has captured the parameters.
        extra: by name, objects with state_dict and load_state_dict, generators, tensors or plain
            values. Wrap those that differ between ranks in PerRank.

    The other arguments are those of `ckptd.open`.
    """

    def __init__(
        self,
        url: str,
        *,
        model: Module | Iterable[Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        extra: MutableMapping[str, Any] | None = None,
        keep_last: int | None = None,
        group: Any = WORLD,
        transport: str = "auto",
        timeout: float | timedelta = 60.0,
        gpu_budget: int | None = None,
        host_budget: int | None = None,
        incremental: bool = True,
        **credentials: File,
    ) -> None:
        self._models: list[Module] = _listed(model, Module, "model")
        self._optimizers: list[Optimizer] = _listed(optimizer, Optimizer, "optimizer")
        self._extra = {} if extra is None else extra
        for key, item in self._extra.items():
            if isinstance(item, Optimizer):
                raise InvalidArgument(f"extra has the optimizer {key!r}; give it in optimizer=")
        self._settings = Settings(
            keep_last, transport, timeout, gpu_budget, host_budget, incremental, credentials
        )
        self._run = open_over(Group(group), url, self._settings)
        self._guarded: Save | None = None
        self._named: tuple[object, dict[int, str]] = None, {}
        self._hooks = [one.register_step_pre_hook(self._guard) for one in self._optimizers]
        self.report: Report | None = None
        """What the last `resume` restored, if it found a checkpoint."""

    def save(self, step: int, *, overwrite: bool = False) -> Save:
        """Starts saving the state after `step` updates, once the last save is durable.

        Training goes on meanwhile. A failure is raised by the next save, wait or close.
        """
        run = self._run
        save = run._start(lambda: run._flatten(self._state()), step, overwrite, copy=True)
        if self._optimizers:
            self._guarded = save
        else:  # There is no step to guard.
            save._await_captured()
        return save

    def resume(
        self,
        step: int | None = None,
        *,
        required: bool = False,
        init: str | None = None,
        strict: bool = True,
    ) -> int:
        """Restores the latest checkpoint, or `step`, and returns its step; 0 on a new run.

        Args:
            required: raise NotFound on a new run.
            init: ckpt://HOST/RUN[@STEP], which a new run starts from. It must exist.
            strict: False lets keys be missing or unread, and lists them in `report`.
        """
        with self._run._group.together():  # Now, and not hours later at the first save.
            _optimizers.check_parameters(self._optimizers, self._names())
        with contextlib.ExitStack() as stack:
            try:
                stored = stack.enter_context(self._run._find(step))
            except NotFound:
                if step is not None or (required and init is None):
                    raise
                if init is None:
                    return 0
                parent, step = self._open_parent(init)
                stored = stack.enter_context(stack.enter_context(parent)._find(step))
            self.report = self._restore(stored, strict)
        return self.report.step

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._run.wait()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._run.close()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _guard(self, *_: object) -> None:
        if self._guarded and self._guarded._process == os.getpid():
            self._guarded._await(_abi.CAPTURED)
        self._guarded = None

    def _open_parent(self, init: str) -> tuple[Run, int | None]:
        url, step = split_step(init)
        settings = dataclasses.replace(self._settings, keep_last=None)
        return open_over(self._run._group, url, settings), step

    def _names(self) -> dict[int, str]:
        return {
            id(parameter): _plain_name(model, name)
            for model in self._models
            for name, parameter in model.named_parameters()
        }

    def _state(self) -> dict[str, Any]:
        models: dict[str, Any] = {}
        for model in self._models:
            for name, value in _module_state(model, in_place=True).items():
                other = models.setdefault(name, value)
                if other is not value and _bare(other) is not _bare(value):
                    raise InvalidArgument(
                        f"several models have {quote(name)}; give them as one ModuleDict"
                    )
        # Walking the modules again would be a good part of the call.
        known = [(name, id(one)) for name, one in models.items() if not isinstance(one, Flagged)]
        if known != self._named[0]:
            self._named = known, self._names()
        extra = {key: _extra_state(item) for key, item in self._extra.items()}
        return {
            "model": models,
            "optimizer": _optimizers.state_of(self._optimizers, self._named[1]),
            "extra": Flagged(extra, _abi.COPY),
            "rng": PerRank(_rng.get_state(), on_resize="keep"),
        }

    def _restore(self, stored: Stored, strict: bool) -> Report:
        group, parts = self._run._group, stored.root.children
        plan = Plan(stored, stored.root)
        with group.together():
            steps = [_plan_module(plan, one, parts.get("model"), "model") for one in self._models]
            if self._optimizers:
                restorer = _optimizers.Restorer(plan, stored)
                steps += [restorer.plan(one, self._names()) for one in self._optimizers]
            extra = parts["extra"].children if "extra" in parts else {}
            for key in self._extra:
                part = segment(key, self._extra)
                steps.append(
                    _plan_extra(plan, self._extra, key, extra.get(part), join("extra", part))
                )
            if "rng" in parts and (own := plan.own(parts["rng"], "keep")):
                rng = plan.load(own, None)
                steps.append(lambda: _rng.set_state(rng()))
        report = plan.carry_out(group, strict)
        with group.together():
            for step in steps:
                step()
        return report
