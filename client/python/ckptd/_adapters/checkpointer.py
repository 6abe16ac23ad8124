"""The adapter for a hand-written PyTorch loop, which users import from `ckptd.torch`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, MutableMapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.optim import Optimizer

from .._errors import NotFound
from .._native.report import Report
from .._run.client import RunClient
from .._run.options import OpenOptions
from .._run.save import Save
from .._run.urls import split_step
from .._training.guard import OptimizerGuard
from .._training.resume_log import log_resume
from .._training.saver import BackgroundSaver
from .._training.state import TrainingState

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        **options: Unpack[OpenOptions],
    ) -> None:
        self._state = TrainingState(model, optimizer, extra)
        self._options = options
        self._client = RunClient.open(url, options, must_resume=True)
        self._guard = OptimizerGuard(self._state.optimizers)
        self._saver = BackgroundSaver(self._client, self._guard)
        self.report: Report | None = None
        """What the last `resume` restored, if it found a checkpoint."""

    def save(self, step: int, *, overwrite: bool = False) -> Save:
        """Starts saving the state after `step` updates, once the last save is durable.

        Training goes on meanwhile. A failure is raised by the next save, wait or close. But if the
        last save was only lost, to a restart of the server or to a write to the weights, this call
        logs that, and returns once its own save is durable.
        """
        return Save(self._saver.save(self._state.collect, step, overwrite))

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
        client, group = self._client, self._client.group
        with group.together():  # Now, and not hours later at the first save.
            self._state.check()
        self.report, origin = None, None
        with contextlib.ExitStack() as stack:
            try:
                stored = stack.enter_context(client.find(step))
            except NotFound:
                if step is not None or (required and init is None):
                    raise
                if init is None:
                    log_resume(client, "new run")
                    return 0
                url, step = split_step(init)
                parent = stack.enter_context(contextlib.closing(self._open_parent(url)))
                stored = stack.enter_context(parent.find(step))
                origin = f"{url}@{stored.checkpoint.step}"
            if origin and stored.pushed:
                restored = self._state.restore_pushed(stored, group, strict)
                self.report = restored.report
                log_resume(client, f"new run, with the weights of {origin}", restored)
                return 0
            restored = self._state.restore(stored, group, strict)
            self.report = restored.report
        step = self.report.step
        what = f"new run, resumed step {step} from {origin}" if origin else f"resumed step {step}"
        log_resume(client, what, restored)
        return step

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._client.wait()

    def close(self) -> None:
        self._guard.close()
        self._client.close()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open_parent(self, url: str) -> RunClient:
        group = self._client.group.process_group
        return RunClient.open(url, {**self._options, "keep_last": None, "group": group})
