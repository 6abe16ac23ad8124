"""A trainer's run, from the choice of the checkpoint to start from to the last save."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import InvalidArgument, Mismatch, NotFound, make_error, quote
from .._run.client import RunClient
from .._run.options import OpenOptions, check_names, run_fields
from .._run.urls import Url, require_url, run_name, split_step, url_text
from .._state.load_plan import LoadPlan
from .._state.restore_plan import RestorePlan
from .._state.stored import StoredState
from .._training.guard import OptimizerGuard
from .._training.resume_log import log_resume
from .._training.resumer import Resumer
from .._training.saver import BackgroundSaver
from .._training.state import Restored, TrainingState
from .._training.weights import Selection
from .retention import Keep, Retention, without_rules

_MOST_METRICS = 64
_LONGEST_METRIC_NAME = 128
# Parts of a checkpoint that a restore of only the model passes over.
_NOT_THE_MODEL = ("optimizer", "extra", "rng", "buffers")


def checked_url(url: Url, options: OpenOptions) -> str:
    """For `attach`, which cannot open the run yet."""
    check_names(options, OpenOptions)
    run_fields(options)
    run, step = split_step(url)
    if step is not None:
        raise InvalidArgument(f"{quote(url_text(url))} names a step; attach takes a run")
    require_url(run)
    return run


def checkpoint_url(given: object) -> str | None:
    """None if what a trainer was told to load is not ckptd's, and so a file of its own."""
    if not isinstance(given, str | os.PathLike):
        return None
    if (text := os.fspath(given)).startswith("ckpt://"):
        return text
    url = url_text(Path(text))
    return url if Path(split_step(url)[0], "ckptd.json").is_file() else None


def _storable(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A trainer logs all sorts of values. The first ones have the first claim."""
    fitting = (
        (name, float(value))
        for name, value in metrics.items()
        if (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ())
        and name.isprintable()
        and 0 < len(name.encode()) <= _LONGEST_METRIC_NAME
    )
    return dict(itertools.islice(fitting, _MOST_METRICS))


def _read(stored: StoredState, part: str) -> Any:
    if (node := stored.root.children.get(part)) is None:
        return None
    plan = LoadPlan(stored, node)
    value = plan.load(node, "cpu")
    plan.transfer(peek=True)
    return value()


class Source(NamedTuple):
    """A checkpoint that the server keeps until the trainer has read it."""

    stored: StoredState
    name: str
    forked: bool

    def require_step(self, own: int) -> None:
        """Of the trainer's own count. Or its saves would be conflicts, an interval later."""
        if not self.forked and own < self.stored.checkpoint.step:
            raise Mismatch(
                f"{self.name} was saved at the trainer's step {own}; copy it to a new run under "
                f"that step, with ckpt cp {self.name} RUN@{own}"
            )


class TrainerRun:
    """Every method is collective.

    Args:
        parts: the adapter's own parts at the top of a checkpoint. Each must have the first.
    """

    def __init__(self, url: str, options: OpenOptions, parts: tuple[str, ...]) -> None:
        self._options, self._parts = without_rules(options), parts
        self.client = RunClient.open(url, self._options, must_resume=True)
        self._retention = Retention(url, options)
        self._held = contextlib.ExitStack()
        self._guard = OptimizerGuard([])
        self._saver = BackgroundSaver(self.client, self._guard)
        self._last_step: int | None = None

    def find(self, url: str) -> Source:
        """URL[@STEP], of any run."""
        run, step = split_step(url)
        client, forked = self.client, run_name(run) != run_name(self.client.url)
        if forked:
            client = RunClient.open(run, self._options)
            self._held.callback(client.close)
        stored = self._held.enter_context(client.find(step))
        name = f"{run}@{stored.checkpoint.step}"
        if self._parts[0] not in stored.root.children:
            raise Mismatch(
                f"{name} has no {quote(self._parts[0])}, so another kind of program has saved it; "
                "to train from its weights, export them, and start a new run"
            )
        return Source(stored, name, forked)

    def is_new(self) -> bool:
        try:
            self.find(self.client.url)
        except NotFound:
            return True
        return False

    def find_start(self, given: str | None, weights_suffice: bool = False) -> Source | None:
        """The run's own checkpoints come first, so that the same script can be started again."""
        url = self.client.url
        if given and run_name(given) == run_name(url) and split_step(given)[1] is not None:
            source = self.find(given)
            self._require_latest(source)
        else:
            try:
                source = self.find(url)
            except NotFound:
                if given is None or run_name(given) == run_name(url):
                    log_resume(self.client, "new run")
                    return None
                source = self.find(given)
        if "optimizer" not in source.stored.root.children and not weights_suffice:
            raise Mismatch(
                f"training cannot go on from {source.name}, since the trainer was set to save only "
                "the weights; to train from those, export them, and start a new run"
            )
        return source

    def read(self, source: Source, part: str) -> Any:
        """A new value, with its tensors on the host. None if this rank has no such part."""
        with self.client.group.together():
            return _read(source.stored, part)

    def read_as(self, source: Source, part: str, rank: int) -> Any:
        """As `read`, and as that rank of the job that saved it would."""
        found, url = source.stored.checkpoint, split_step(source.name)[0]
        with self.client.group.together():
            other = RunClient(url, self._options, rank, found.world_size, bytes(16))
            with contextlib.closing(other), contextlib.closing(other.look_up(found.id)) as same:
                return _read(StoredState(same, rank, found.world_size), part)

    def fill(self, source: Source, parts: dict[str, Any], advice: str) -> None:
        """Restores these parts in place, strictly."""
        root = source.stored.root
        tops = {name: node for name, node in root.children.items() if name in parts}
        root = dataclasses.replace(root, children=tops)
        plan = RestorePlan(source.stored, root)
        with self.client.group.together():
            plan.fill(parts, root, root.path)
        plan.carry_out(self.client.group, True, advice)

    def bind(self, state: TrainingState, optimizers: Collection[Any] = ()) -> None:
        """Once the trainer has wrapped the model and made its optimizers. `optimizers` are those
        that the adapter saves in its own way."""
        state.check(self.client.group, warn=True)
        self.client.wait()
        self._guard.close()
        self._guard = OptimizerGuard([*state.optimizers, *optimizers])
        self._saver = BackgroundSaver(self.client, self._guard)

    def resume(self, source: Source, state: TrainingState, others: Collection[str] = ()) -> None:
        """`others` are parts that the adapter has restored in its own way."""
        parts = (*self._parts, *others)
        self._resumed(source, state.restore(source.stored, self.client.group, True, parts))

    def resume_weights(self, source: Source, state: TrainingState) -> None:
        """From a checkpoint that has only those, in any dtype."""
        restored = state.restore_weights(source.stored, self.client.group, True, Selection())
        self._resumed(source, restored)

    def start_from_weights(self, url: str, state: TrainingState) -> None:
        """Those of any checkpoint or pushed model."""
        Resumer(self.client, state, self._options, True).from_other_run(url, Selection())

    def restore_model(self, source: Source, state: TrainingState) -> None:
        """`state` has a model, and nothing else."""
        state.restore(source.stored, self.client.group, True, (*self._parts, *_NOT_THE_MODEL))

    def release(self) -> None:
        """Lets go of what has been found."""
        self._held.close()

    def save(
        self, step: int, parts: Callable[[], object], metrics: Mapping[str, Any], keep: Keep
    ) -> None:
        task = self._saver.save(parts, step, step == self._last_step, _storable(metrics))
        self._last_step = step
        if self.client.rank == 0:
            self._retention.apply_behind(task, keep)

    def wait_captured(self) -> None:
        self._guard.wait()

    def close(self) -> None:
        """Waits for the last save, and raises its failure."""
        self.release()
        self._guard.close()
        try:
            self.client.close()
        finally:
            self._retention.close()

    def _resumed(self, source: Source, restored: Restored) -> None:
        client, step = self.client, source.stored.checkpoint.step
        if source.forked:
            log_resume(client, f"new run, resumed step {step} from {source.name}", restored)
        else:
            client.note_resumed(source.stored)
            self._last_step = step
            log_resume(client, f"resumed step {step}", restored)

    def _require_latest(self, source: Source) -> None:
        """Or the first save would be a conflict, an interval later."""
        with self.client.group.together():
            listed = self.client.checkpoints() if self.client.rank == 0 else []
            if any(one.step > source.stored.checkpoint.step and not one.damaged for one in listed):
                raise make_error(
                    "conflict",
                    f"the run has later steps than {source.name}; remove them with ckpt rewind "
                    f"{source.name}, or attach another run",
                )
