"""Putting ckptd's methods in place of those with which a Trainer saves and resumes."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import transformers

from ..._errors import InvalidArgument, InvalidType, make_error
from ..._log import log
from ..._run.options import OpenOptions
from ..._run.urls import Url
from ..._trainers.hooks import names_used_by, require_hooks
from ..._trainers.run import TrainerRun, checked_url, checkpoint_url
from .training import PARTS, Training

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TESTED = "5.27"
_HOOKS = {
    "train": ("resume_from_checkpoint", "trial"),
    "get_batch_samples": ("epoch_iterator",),
    "store_flos": (),
    "_determine_best_metric": ("metrics",),
    "_save_checkpoint": ("model", "trial"),
    "_load_from_checkpoint": ("resume_from_checkpoint",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
}
# Only the Trainer's own `_save_checkpoint` calls these.
_FILE_WRITERS = ("_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")


class _Settings(NamedTuple):
    url: str
    options: OpenOptions
    extra: MutableMapping[str, Any] | None


class _Attached(transformers.Trainer):  # type: ignore[misc]
    """It stands between a subclass and Trainer, so that the subclass's overrides still run."""

    _ckptd_settings: _Settings
    _ckptd: Training | None = None

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:
            raise InvalidArgument(
                "the trials of a search cannot share a run; search without attach"
            )
        url, options, extra = self._ckptd_settings
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(contextlib.closing(TrainerRun(url, options, PARTS)))
            source = run.find_start(checkpoint_url(resume_from_checkpoint))
            if source and resume_from_checkpoint is False:
                raise make_error(
                    "conflict",
                    f"resume_from_checkpoint is False, and {source.name} exists; attach a new run",
                )
            training = self._ckptd = Training(self, run, source, extra)
            stack.callback(delattr, self, "_ckptd")
            # First, so that the others find the best model loaded at the end.
            self.callback_handler.callbacks.insert(0, training)
            stack.callback(self.remove_callback, training)
            if source:
                resume_from_checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
                training.write_trainer_state(resume_from_checkpoint)
            elif checkpoint_url(resume_from_checkpoint):
                resume_from_checkpoint = None
            return super().train(resume_from_checkpoint, None, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer would take one more step each time that a finished job is started."""
        if self._ckptd and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def _determine_best_metric(self, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The log may lack what a callback or a subclass has added to an evaluation."""
        if self._ckptd:
            self._ckptd.evaluations = {self.state.global_step: metrics}
        return super()._determine_best_metric(metrics, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._ckptd:
            self._ckptd.save()
        else:
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The model is restored with the optimizer, once it has been wrapped and sharded."""
        if not (self._ckptd and self._ckptd.source):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._ckptd and self._ckptd.source:
            self._ckptd.resume()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._ckptd and self._ckptd.source:
            self._ckptd.set_generators()
        else:
            super()._load_rng_state(checkpoint)


def _check_subclass(kind: type) -> None:
    for one in kind.__mro__[: kind.__mro__.index(transformers.Trainer)]:
        for name, method in vars(one).items():
            cut_off = name in _HOOKS and name not in names_used_by(method)
            if name in _FILE_WRITERS or (cut_off and name.startswith(("_", "train"))):
                raise InvalidArgument(
                    f"{one.__name__}.{name} "
                    + ("does not call the Trainer's own" if cut_off else "writes files of its own")
                    + ", so a job could not be resumed; drop it, and give that state as extra="
                )


def _check_settings(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled or args.device.type not in ("cpu", "cuda"):
        what = "DeepSpeed" if trainer.is_deepspeed_enabled else f"the device {args.device.type}"
        raise InvalidArgument(
            f"ckptd cannot save under {what}; use DDP or FSDP, on CUDA or the CPU"
        )
    if args.push_to_hub and args.hub_strategy != "end":
        raise InvalidArgument(
            'no folder is written at a save, so none can be pushed then; set hub_strategy="end"'
        )
    if args.save_strategy == "no":
        log(logging.WARNING, 'save_strategy is "no", so the Trainer will save nothing')


def attach(
    trainer: transformers.Trainer,
    url: Url,
    *,
    extra: MutableMapping[str, Any] | None = None,
    **options: Unpack[OpenOptions],
) -> None:
    """Makes `trainer.train()` resume from the run if it can, and save to it in the background.

    The trainer's own arguments say when to save and what to keep. Call it on every rank.

    Args:
        url: ckpt://HOST/RUN, or a folder such as "./checkpoints".
        extra: other state to save and resume, as for `ckptd.torch.Checkpointer`.

    The other arguments are those of `ckptd.open`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise InvalidType(f"attach takes a transformers.Trainer, not {type(trainer).__name__}")
    if isinstance(trainer, _Attached):
        raise InvalidArgument(f"the trainer is attached to {trainer._ckptd_settings.url} already")
    settings = _Settings(checked_url(url, options), options, extra)
    require_hooks(
        f"transformers {transformers.__version__}", _TESTED, {transformers.Trainer: _HOOKS}
    )
    kind = type(trainer)
    _check_subclass(kind)
    _check_settings(trainer)
    bases = (_Attached,) if kind is transformers.Trainer else (kind, _Attached)
    trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer._ckptd_settings = settings
