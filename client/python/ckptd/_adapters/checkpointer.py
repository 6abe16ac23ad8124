"""The adapter for a hand-written PyTorch loop, which users import from `ckptd.torch`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterable, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from .._errors import InvalidArgument, Mismatch, NotFound, list_some, quote
from .._group import WORLD, Group
from .._log import log
from .._native import abi
from .._native.credentials import File
from .._native.report import Report
from .._run.run import Run, Settings, open_over, split_step
from .._run.save import Save
from .._state.flatten import Flagged, PerRank
from .._state.paths import join, segment
from .._state.restore_plan import RestorePlan
from .._state.stored import StoredState
from .._training import extras, optimizers, pushed, rng
from .._training.modules import module_state, plain_name, plan_module, weight_names
from .._training.saver import BackgroundSaver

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
        own = dataclasses.replace(self._settings, must_resume=True)
        self._run = open_over(Group(group), url, own)
        self._saver = BackgroundSaver(self._run)
        self._guarded: Save | None = None
        self._named: tuple[object, dict[int, str]] = None, {}
        self._hooks = [one.register_step_pre_hook(self._guard) for one in self._optimizers]
        self.report: Report | None = None
        """What the last `resume` restored, if it found a checkpoint."""

    def save(self, step: int, *, overwrite: bool = False) -> Save:
        """Starts saving the state after `step` updates, once the last save is durable.

        Training goes on meanwhile. A failure is raised by the next save, wait or close. But if the
        last save was only lost, to a restart of the server or to a write to the weights, this call
        logs that, and returns once its own save is durable.
        """
        self._guarded = self._saver.save(
            lambda: self._run._flatten(self._state()), step, overwrite, bool(self._optimizers)
        )
        return self._guarded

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
            init: ckpt://HOST/RUN[@STEP], which a new run starts from. It must exist. Of a model
                that `ckpt push` stored, it takes the weights, and returns 0.
            strict: False lets keys be missing or unread, and lists them in `report`. A checkpoint
                that has none of the weights is a Mismatch all the same.
        """
        with self._run._group.together():  # Now, and not hours later at the first save.
            optimizers.check_parameters(self._optimizers, self._names())
        self.report, origin = None, None
        with contextlib.ExitStack() as stack:
            try:
                stored = stack.enter_context(self._run._find(step))
            except NotFound:
                if step is not None or (required and init is None):
                    raise
                if init is None:
                    self._log_resume("new run", [])
                    return 0
                parent, step = self._open_parent(init)
                stored = stack.enter_context(stack.enter_context(parent)._find(step))
                origin = f"{parent.url}@{stored.checkpoint.step}"
            if origin and stored.pushed:
                self.report, left_alone = self._take_weights(stored, strict)
                self._log_resume(f"new run, with the weights of {origin}", left_alone)
                return 0
            self.report, left_alone = self._restore(stored, strict)
        step = self.report.step
        self._log_resume(
            f"new run, resumed step {step} from {origin}" if origin else f"resumed step {step}",
            left_alone,
        )
        return step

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
            self._guarded._await(abi.CAPTURED)
        self._guarded = None

    def _open_parent(self, init: str) -> tuple[Run, int | None]:
        url, step = split_step(init)
        settings = dataclasses.replace(self._settings, keep_last=None)
        return open_over(self._run._group, url, settings), step

    def _names(self) -> dict[int, str]:
        return {
            id(parameter): plain_name(model, name)
            for model in self._models
            for name, parameter in model.named_parameters()
        }

    def _state(self) -> dict[str, Any]:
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
            "optimizer": optimizers.state_of(self._optimizers, self._named[1]),
            "extra": Flagged(extra, abi.VIEW_COPY),
            "rng": PerRank(rng.get_state(), on_resize="keep"),
        }

    def _restore(self, stored: StoredState, strict: bool) -> tuple[Report, list[str]]:
        """Also returns what it left alone by rule."""
        group, parts = self._run._group, stored.root.children
        plan = RestorePlan(stored, stored.root, pickles_as_bytes=False)
        self._require_some(stored)
        extra, optimizer = extras.ExtraRestorer(plan), None
        (any_optimizers,) = group.any_of([bool(self._optimizers)])
        with group.together():
            steps = [plan_module(plan, one, parts.get("model"), "model") for one in self._models]
            if any_optimizers:
                optimizer = optimizers.OptimizerRestorer(plan, stored)
                steps += [optimizer.plan(one, self._names()) for one in self._optimizers]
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
        return dataclasses.replace(report, unread=report.unread + extra.dropped), plan.left_alone

    def _require_some(self, stored: StoredState) -> None:
        """Some rank must find a weight, or if there is no model, a part of `extra`."""
        group = self._run._group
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

    def _take_weights(self, stored: StoredState, strict: bool) -> tuple[Report, list[str]]:
        report = pushed.load_weights(self._models, stored, self._run._group, strict)
        extra = [join("extra", segment(key, self._extra)) for key in self._extra]
        return report, ["optimizer"] * bool(self._optimizers) + extra + ["rng"]

    def _log_resume(self, what: str, left_alone: list[str]) -> None:
        """Collective. A rank leaves the line to rank 0, unless its own says something else."""
        missing, unread = (self.report.missing, self.report.unread) if self.report else ([], [])
        for title, names in (("left alone", left_alone + missing), ("not read", unread)):
            if names:
                what += f"; {title}: {list_some(names)}"
        group = self._run._group
        own = hashlib.sha256(what.encode()).digest()
        first = group.share(b"" if group.rank else own, len(own))
        if group.rank == 0 or own != first:
            rank = f", rank {group.rank}" if group.rank else ""
            level = logging.WARNING if missing or unread else logging.INFO
            log(level, f"{self._run.url}{rank}: {what}")
