"""Keeping optimizers from changing what a background save still reads."""

from collections.abc import Iterable

from torch.optim import Optimizer

from .._native import abi
from .._run.save_task import SaveTask


class OptimizerGuard:
    """Makes the next step of any of the optimizers wait until a save is captured."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._task: SaveTask | None = None
        self._hooks = [one.register_step_pre_hook(self._before_step) for one in optimizers]

    @property
    def has_optimizers(self) -> bool:
        return bool(self._hooks)

    def protect(self, task: SaveTask) -> None:
        """A failure of the save ends the wait too, and is left for a later call to raise."""
        self._task = task

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, *_: object) -> None:
        if self._task and not self._task.inherited:
            self._task.block_until(abi.CAPTURED)
        self._task = None
