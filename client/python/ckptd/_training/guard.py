"""Keeping optimizers from changing what a background save still reads."""

from collections.abc import Iterable
from typing import Any

from .._native import abi
from .._run.save_task import SaveTask
from .optimizer_layers import layers


class OptimizerGuard:
    """Makes the next step of any of the optimizers wait until a save is captured."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._task: SaveTask | None = None
        # A wrapper may have skipped Optimizer.__init__, and so have no hooks.
        hookable = [
            [one for one in layers(optimizer) if "_optimizer_step_pre_hooks" in vars(one)]
            for optimizer in optimizers
        ]
        self.guards_all = bool(hookable) and all(hookable)
        self._hooks = [one.register_step_pre_hook(self.wait) for some in hookable for one in some]

    def protect(self, task: SaveTask) -> None:
        """A failure of the save ends the wait too, and is left for a later call to raise."""
        self._task = task

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def wait(self, *_: object) -> None:
        if self._task and not self._task.inherited:
            self._task.block_until(abi.CAPTURED)
        self._task = None
