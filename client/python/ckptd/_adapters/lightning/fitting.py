"""One call of a Trainer's `fit`, and loading a checkpoint for it or for an evaluation."""

from __future__ import annotations

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ..._errors import Error, InvalidArgument
from ..._log import log
from ..._native import abi
from ..._state.flatten import flatten
from ..._state.markers import Flagged, PerRank
from ..._trainers.hooks import wrapped
from ..._trainers.run import Source, TrainerRun
from ..._training.names import plain_name
from ..._training.state import TrainingState
from .model_checkpoints import ModelCheckpoints
from .position import Position

PARTS = "lightning", "position"
_EPOCH_OVER = "ckptd_epoch_over"  # In Lightning's dict, unless that was imported from a file.
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def is_sharded(trainer: Any) -> bool:
    """Such a strategy loads the model in place, and hooks get no state dict."""
    return bool(trainer.strategy.restore_checkpoint_after_setup)


def state_of(trainer: Any, optimizers: object) -> TrainingState:
    strict = trainer.lightning_module.strict_loading
    return TrainingState(trainer.strategy.model, optimizers, None, lambda _: not strict)


def _own_names(trainer: Any) -> tuple[dict[str, str], Any]:
    """By stored name, those of the module's own state dict, and that dict's versions."""
    if is_sharded(trainer):
        return {}, None
    state = trainer.lightning_module.state_dict()
    names = {plain_name(trainer.lightning_module, name): name for name in state}
    return names, getattr(state, "_metadata", None)


def hand_over(trainer: Any, run: TrainerRun, source: Source) -> dict[str, Any]:
    """Gives Lightning the dict that it would have read from a file, but for the optimizers."""
    checkpoint: dict[str, Any] = run.read(source, "lightning") | {"optimizer_states": []}
    if not is_sharded(trainer):
        (names, versions), stored = _own_names(trainer), run.read(source, "model")
        state: Any = OrderedDict((names.get(name, name), one) for name, one in stored.items())
        state._metadata = versions
        checkpoint["state_dict"] = state
    connector = trainer._checkpoint_connector
    connector._ckpt_path, connector._loaded_checkpoint = source.name, checkpoint
    return checkpoint


class Fitting:
    """It begins where Lightning would read its checkpoint. `stack` ends with the call."""

    def __init__(
        self,
        trainer: Any,
        run: TrainerRun,
        source: Source | None,
        position: Position,
        stack: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._run, self._source = trainer, run, source
        self._callbacks = ModelCheckpoints(trainer, run.client.url, stack)
        self._position = position
        self._epoch_over: bool | None = None
        self._unstorable: set[str] = set()
        if source:
            checkpoint = hand_over(trainer, run, source)
            self._epoch_over = checkpoint.get(_EPOCH_OVER)
            foreign = source.forked or "position" not in source.stored.root.children
            self._callbacks.adopt(checkpoint, foreign)
        loop = trainer.fit_loop
        for owner, name, wrapper in (
            (trainer._checkpoint_connector, "restore_training_state", self._restore),
            (loop.epoch_loop, "on_advance_end", self._end_batch),
            (loop, "on_advance_end", self._end_epoch),
            (loop, "on_run_end", self._end_training),
        ):
            stack.enter_context(wrapped(owner, name, wrapper))

    def _restore(self, restore: Callable[[], None]) -> None:
        trainer, run, source = self._trainer, self._run, self._source
        if source and trainer.ckpt_path != source.name:
            raise InvalidArgument(
                f"a callback has loaded {trainer.ckpt_path} in place of {source.name}; search for "
                "a learning rate or a batch size with a Tuner, before fit"
            )
        self._state = state_of(trainer, trainer.optimizers)
        self._names, _ = _own_names(trainer)
        run.bind(self._state)
        if source:
            run.resume(source, self._state, () if is_sharded(trainer) else ("model", "buffers"))
        restore()
        if source:
            source.require_step(trainer.global_step)
        if source and self._epoch_over is not None:
            self._position.resume(run.read(source, "position"), self._epoch_over)
        run.release()
        self._source = None

    # A callback asks for a save before the validation, the schedulers and the other callbacks have
    # had their turn. The save begins once they have, and serves all that asked at that step.
    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        try:
            end(fetcher)
        except SystemExit:  # Lightning's answer to SIGTERM.
            self._save_if_asked(epoch_over=False)
            raise
        if not self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._save_if_asked(epoch_over=False)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        try:
            end()
        except SystemExit:
            self._save_if_asked(epoch_over=True)
            raise
        self._save_if_asked(epoch_over=True)

    def _end_training(self, end: Callable[[], None]) -> None:
        end()
        self._save_if_asked(epoch_over=True)
        self._run.client.wait()  # The model is about to leave the GPU.

    def _save_if_asked(self, epoch_over: bool) -> None:
        callbacks = self._callbacks
        if callbacks.asked:
            callbacks.asked = False
            step, metrics = self._trainer.global_step, callbacks.metrics()
            self._run.save(step, lambda: self._parts(epoch_over), metrics, callbacks.keep())

    def _parts(self, epoch_over: bool) -> dict[str, Any]:
        trainer, names = self._trainer, self._names
        checkpoint: dict[str, Any] = {_EPOCH_OVER: epoch_over, **self._callbacks.state()}

        def through_hooks(state: dict[str, Any]) -> dict[str, Any]:
            own = OrderedDict((names.get(name, name), one) for name, one in state.items())
            with (
                torch.no_grad(),
                wrapped(trainer.strategy, "lightning_module_state_dict", lambda _: own),
                wrapped(trainer.strategy, "optimizer_state", lambda *_: {}),
            ):
                dump = trainer._checkpoint_connector.dump_checkpoint(self._callbacks.weights_only)
            checkpoint.update(dump)
            stored = {name: plain for plain, name in names.items()}
            return {stored.get(key, key): one for key, one in checkpoint.pop("state_dict").items()}

        parts = self._state.collect(edit=through_hooks)
        checkpoint.pop("optimizer_states", None)
        if self._callbacks.weights_only:
            del parts["optimizer"]
        position = Flagged(self._position.state(checkpoint["loops"]), abi.VIEW_COPY)
        parts["position"] = PerRank(position, on_resize="keep")
        if trainer.is_global_zero:
            parts["lightning"] = Flagged(self._storable(checkpoint), abi.VIEW_COPY)
        return parts

    def _storable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Hyperparameters may be any object, and no resume reads them."""
        checkpoint.pop("hparams_type", None)
        checkpoint.pop("datamodule_hparams_type", None)
        for part in checkpoint.keys() & _HYPER_PARAMETERS:
            values = checkpoint[part] = dict(checkpoint[part])
            for name in list(values):
                try:
                    flatten({name: values[name]})
                except Error as error:
                    del values[name]
                    if name not in self._unstorable:
                        self._unstorable.add(name)
                        log(logging.WARNING, f"a hyperparameter is not saved: {error}")
        return checkpoint
