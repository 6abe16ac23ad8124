"""The adapter for a hand-written PyTorch loop, which users import from `ckptd.torch`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.optim import Optimizer

from .._errors import InvalidArgument, NotFound
from .._native.report import Report
from .._run.client import RunClient
from .._run.metrics import Metrics
from .._run.options import OpenOptions
from .._run.save import Save
from .._run.urls import Url
from .._training.guard import OptimizerGuard
from .._training.preemption import Preemption
from .._training.resume_log import log_resume
from .._training.resumer import Resumer
from .._training.saver import BackgroundSaver
from .._training.state import TrainingState
from .._training.weights import Selection

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Checkpointer:
    """Saves and resumes a model, its optimizer, each rank's random generators, and `extra`.

    Collective over `group`. It works alone, and under DDP, FSDP, ZeRO and tensor parallelism.

    Args:
        url: ckpt://HOST/RUN, or a folder such as "./checkpoints".
        model: a module, or for a pipeline this rank's list of them.
        optimizer: likewise. Its step waits until a save has captured the parameters.
        extra: by name, objects with state_dict and load_state_dict, generators, tensors or plain
            values. Wrap those that differ between ranks in PerRank.

    The other arguments are those of `ckptd.open`.
    """

    def __init__(
        self,
        url: Url,
        *,
        model: Module | Iterable[Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        extra: MutableMapping[str, Any] | None = None,
        **options: Unpack[OpenOptions],
    ) -> None:
        self._state = TrainingState(model, optimizer, extra)
        self._options = options
        self._client = RunClient.open(url, options, must_resume=True)
        self._state.check(self._client.group, warn=True)
        self._preemption = Preemption(self._client.group)
        self._guard = OptimizerGuard(self._state.optimizers)
        self._saver = BackgroundSaver(self._client, self._guard)
        self.report: Report | None = None
        """What the last `resume` restored, if it found a checkpoint."""

    def save(self, step: int, *, overwrite: bool = False, metrics: Metrics | None = None) -> Save:
        """Starts saving the state after `step` updates, once the last save is durable.

        Training goes on meanwhile. A failure is raised by the next save, wait or close. But if the
        last save was only lost, to a restart of the server or to a write to the weights, this call
        logs that, and returns once its own save is durable.
        """
        return Save(self._saver.save(self._state.collect, step, overwrite, metrics))

    def resume(
        self,
        step: int | None = None,
        *,
        required: bool = False,
        init: Url | None = None,
        weights: Url | None = None,
        rename: Mapping[str, str] | None = None,
        skip: Iterable[str] | None = None,
        fallback: bool = False,
        strict: bool = True,
    ) -> int:
        """Restores the latest checkpoint, or `step`, and returns its step; 0 on a new run.

        Args:
            required: raise NotFound on a new run.
            init: URL[@STEP] to fork, if the run is new. It takes that checkpoint's step, optimizer,
                `extra` and generators too.
            weights: URL[@STEP] for a warm start, if the run is new. It takes only the weights, cast
                as needed, and returns 0.
            rename: for `weights`, from prefixes of the model's names to the stored ones.
            skip: for `weights`, glob patterns of the names that are to be left alone.
            fallback: pass over damaged checkpoints, to the newest that is sound.
            strict: False lets keys be missing or unread, and lists them in `report`. A checkpoint
                that has none of the weights is a Mismatch all the same.
        """
        if init is not None and weights is not None:
            raise InvalidArgument("give init= to fork a run, or weights= to take only its weights")
        if weights is None and (rename or skip):
            raise InvalidArgument("rename= and skip= go with weights=")
        selection = None if weights is None else Selection(rename, skip)
        origin = init if weights is None else weights
        self._state.check(self._client.group)
        self.report = None
        resumer = Resumer(self._client, self._state, self._options, strict)
        resumed = resumer.from_own_run(step, fallback)
        if resumed is None and origin is not None:
            resumed = resumer.from_other_run(origin, selection)
        if resumed is not None:
            self.report = resumed.report
            return resumed.step
        if required:
            raise NotFound(f"{self._client.url} has no checkpoints")
        log_resume(self._client, "new run")
        return 0

    def preempted(self) -> bool:
        """Whether SIGTERM or SIGUSR1 has reached any rank. Collective, so all get one answer.

        From the first call until `close`, those signals do not end the process.
        """
        return self._preemption.ask()

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._client.wait()

    def close(self) -> None:
        self._close(failing=False)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(failing=error is not None)

    def _close(self, failing: bool) -> None:
        """A signal that ended the process would hide the exception."""
        self._guard.close()
        try:
            self._client.close()
        except BaseException:
            failing = True
            raise
        finally:
            self._preemption.close(pass_on=not failing)
