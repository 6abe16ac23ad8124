"""Taking over where a Trainer loads a checkpoint."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._errors import InvalidArgument, InvalidType
from ..._log import log
from ..._run.options import OpenOptions
from ..._run.urls import Url
from ..._trainers.hooks import require_hooks, wrapped
from ..._trainers.run import TrainerRun, checked_url, checkpoint_url
from ..._training.layout import without_paths
from .fitting import PARTS, Fitting, hand_over, is_sharded, state_of
from .model_checkpoints import model_checkpoints
from .position import Position

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TESTED = "2.6"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # It is published under both names.


def _require_hooks(trainer: Any, package: Any) -> None:
    require_hooks(
        f"Lightning {package.__version__}",
        _TESTED,
        {
            package.Trainer: {"_run": ("model", "ckpt_path"), "save_checkpoint": ("filepath",)},
            type(trainer._checkpoint_connector): {
                "_parse_ckpt_path": ("state_fn", "ckpt_path"),
                "resume_start": ("checkpoint_path",),
                "restore_training_state": (),
                "dump_checkpoint": ("weights_only",),
            },
            package.strategies.Strategy: {
                "lightning_module_state_dict": (),
                "optimizer_state": ("optimizer",),
                "process_dataloader": ("dataloader",),
                "on_train_start": (),
                "save_checkpoint": ("checkpoint",),
            },
            package.callbacks.ModelCheckpoint: {
                "format_checkpoint_name": ("metrics",),
                "file_exists": ("filepath",),
                "_save_checkpoint": ("trainer", "filepath"),
                "_remove_checkpoint": ("trainer", "filepath"),
            },
            type(trainer.fit_loop): {
                "on_advance_end": (),
                "on_run_end": (),
                "on_iteration_done": (),
                "_load_combined_loader_states": (),
            },
            type(trainer.fit_loop.epoch_loop): {
                "reset": (),
                "on_run_start": ("data_fetcher",),
                "on_advance_end": ("data_fetcher",),
                "_num_ready_batches_reached": (),
            },
        },
    )


class _Attachment:
    """Its methods stand in the trainer's attributes. They can be pickled, for spawned ranks."""

    def __init__(self, trainer: Any, url: str, options: OpenOptions) -> None:
        self._trainer, self.url, self._options = trainer, url, options

    def parse_path(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        connector = self._trainer._checkpoint_connector
        if ckpt_path == "last":
            return None if state_fn == "fit" else self.url
        return type(connector)._parse_ckpt_path(connector, state_fn, ckpt_path, *args, **kwargs)

    def write_file(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        strategy = self._trainer.strategy
        type(strategy).save_checkpoint(strategy, without_paths(checkpoint), *args, **kwargs)

    def run(self, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        given = self.url if ckpt_path == self.url else checkpoint_url(ckpt_path)
        tuning = any(getattr(one, "_early_exit", False) for one in trainer.callbacks)
        fitting = trainer.state.fn == "fit" and not (tuning or trainer.fast_dev_run)
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as once:
            position = Position(trainer, stack) if fitting else None

            def start(read_file: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
                """By now there is a process group, and the model has added its callbacks."""
                once.close()
                run = TrainerRun(self.url, self._options, PARTS)
                stack.callback(run.close)
                if position is None:
                    self._load_model(run, str(given))
                    return
                source = run.find_start(given)
                if source is None:
                    read_file(None if given else path, *args, **kwargs)
                Fitting(trainer, run, source, position, stack)

            if fitting or given:
                once.enter_context(wrapped(trainer._checkpoint_connector, "resume_start", start))
            return type(trainer)._run(trainer, model, ckpt_path, *args, **kwargs)

    def _load_model(self, run: TrainerRun, url: str) -> None:
        trainer, source = self._trainer, run.find(url)
        # The callbacks know the best of the whole run, and must not go back to this step's.
        checkpoint = hand_over(trainer, run, source)
        checkpoint.update(without_paths(checkpoint))
        if is_sharded(trainer):
            run.restore_model(source, state_of(trainer, None))
        run.release()


def attach(trainer: Any, url: Url, **options: Unpack[OpenOptions]) -> None:
    """Makes `trainer.fit` resume from the run if it can, and save to it in the background.

    The trainer's ModelCheckpoint callbacks say when to save and what to keep.

    Args:
        url: ckpt://HOST/RUN, or a folder such as "./checkpoints".

    The other arguments are those of `ckptd.open`.
    """
    loaded = [sys.modules[name] for name in _PACKAGES if name in sys.modules]
    package = next((one for one in loaded if isinstance(trainer, one.Trainer)), None)
    if package is None:
        raise InvalidType(f"attach takes a lightning.Trainer, not {type(trainer).__name__}")
    if "_run" in vars(trainer):
        raise InvalidArgument("the trainer is attached already")
    attachment = _Attachment(trainer, checked_url(url, options), options)
    _require_hooks(trainer, package)
    strategy, device = trainer.strategy, trainer.accelerator
    usable = (package.accelerators.CPUAccelerator, package.accelerators.CUDAAccelerator)
    if isinstance(strategy, package.strategies.DeepSpeedStrategy) or not isinstance(device, usable):
        raise InvalidArgument(
            f"ckptd cannot save under {type(strategy).__name__} on a {type(device).__name__}; use "
            "one device, DDP, FSDP or ModelParallelStrategy, on CUDA or the CPU"
        )
    if not model_checkpoints(trainer):
        log(logging.WARNING, "the trainer has no ModelCheckpoint, so it will save nothing")
    trainer._run = attachment.run
    strategy.save_checkpoint = attachment.write_file
    trainer._checkpoint_connector._parse_ckpt_path = attachment.parse_path
