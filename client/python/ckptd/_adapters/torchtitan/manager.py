"""TorchTitan's checkpoint manager, with ckptd in place of its folder."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch

from ..._errors import Error, InvalidArgument, Mismatch
from ..._native import abi
from ..._run.options import OpenOptions
from ..._state.markers import Flagged
from ..._trainers.hooks import require_hooks
from ..._trainers.retention import Keep
from ..._trainers.run import Source, TrainerRun, checked_url, checkpoint_url
from ..._training.state import TrainingState
from .position import ENGINE, LOADER, Position

TESTED = "0.4"

try:
    import torchtitan
    from torchtitan.components import checkpointer as titan
except ImportError as error:
    raise Error(f"ckptd.torchtitan needs TorchTitan {TESTED}: {error}") from error

PARTS = ("torchtitan", "position")
# Only the optimizers' step changes these, and TorchTitan lets a save be captured before that.
_READ_IN_PLACE = ("optimizer", "ema")
_HOOKS = {
    titan.CheckpointManager: {
        "load": ("step",),
        "_save": ("curr_step", "last_step"),
        "_should_save": ("curr_step", "last_step"),
        "_save_last_step": ("curr_step",),
        "_states_to_load": ("model_only",),
        "_is_purge_exempt": ("step",),
        "_maybe_wait_for_staging": (),
        "_find_load_step": (),
        "_close": (),
    }
}


class CheckpointManager(titan.CheckpointManager):  # type: ignore[misc]
    """Saves in the background to a run, and resumes from it. Its base class still does what has to
    be files: the first load from TorchTitan's or Hugging Face's formats, and `last_save_in_hf`."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        url: str
        """ckpt://HOST/RUN, or a folder."""

        options: OpenOptions = dataclasses.field(default_factory=OpenOptions)
        """The keywords of `ckptd.open`."""

    _run: TrainerRun | None = None

    def __init__(self, config: Config, *, model_parts: list[Any], **others: Any) -> None:
        require_hooks(f"TorchTitan {torchtitan.__version__}", TESTED, _HOOKS)
        url = checked_url(config.url, config.options)
        if config.options.get("keep_best"):
            raise InvalidArgument("keep_best cannot work, since TorchTitan gives a save no metrics")
        if config.initial_load_in_hf and checkpoint_url(config.initial_load_path):
            raise InvalidArgument(
                "initial_load_in_hf needs files; write them with ckpt pull, and name that folder"
            )
        for_files = copy.copy(config)
        for_files.async_mode, for_files.keep_latest_k = "disabled", 0
        super().__init__(for_files, model_parts=model_parts, **others)
        self._keep = Keep(config.keep_latest_k or None, exempt=self._is_purge_exempt)
        self._run = TrainerRun(url, config.options, PARTS)
        self._model = TrainingState(model_parts, None, None)
        self._position = Position(self._run, self.states)
        self._run.bind(self._model, self.states["optimizer"].optimizers)

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """From the run if it has a checkpoint, and otherwise from where the config says."""
        run = self._open_run()
        initial = checkpoint_url(self.initial_load_path)
        if initial and self._find_load_step() != -1:  # Its own folder comes first, as usual.
            initial = None
        chosen = None if step == -1 else f"{run.client.url}@{step}"
        try:
            if chosen and self.load_only:
                source: Source | None = run.find(chosen)
            elif not chosen and initial and self.initial_load_model_only and run.is_new():
                run.start_from_weights(initial, self._model)
                self._start_average()
                return True
            else:
                source = run.find_start(chosen or initial, weights_suffice=True)
            if source is None:
                return bool(super().load(step))
            self._restore(run, source)
            return True
        finally:
            run.release()

    def _restore(self, run: TrainerRun, source: Source) -> None:
        stored, step = source.stored.root.children, source.stored.checkpoint.step
        wanted = self._states_to_load(False)
        own = not (source.forked or self.load_only)
        if own and ENGINE not in wanted:
            raise InvalidArgument(
                f"without {ENGINE} the steps would start over, and the run has step {step}; use a "
                "new run, with this one as initial_load_path"
            )
        finished = own and step >= self.states[ENGINE].config.training.steps
        if "optimizer" in stored:
            parts = {name: one.state_dict() for name, one in self._parts(wanted).items()}
            run.fill(source, parts, "; to go on without a part, list it in exclude_from_loading")
            for name, state in parts.items():
                wanted[name].load_state_dict(state)
            run.resume(source, self._model, stored.keys() - {"model", "buffers", "rng"})
        elif step == 0 or finished or self.load_only:  # Step 0 is a seed checkpoint.
            wanted = {ENGINE: self.states[ENGINE]}
            run.resume_weights(source, self._model)
        else:
            remedy = (
                "name an earlier step, or set initial_load_model_only"
                if source.forked
                else "to go on from the step before, remove it with ckpt rm, and to train from its "
                "weights, give it as initial_load_path of a new run"
            )
            raise Mismatch(
                f"training cannot go on from {source.name}, since last_save_model_only has left "
                f"only the weights in it; {remedy}"
            )
        self._position.restore(source, run.read(source, PARTS[0]), wanted)
        if "ema" not in wanted:
            self._start_average()

    def _start_average(self) -> None:
        if "ema" in self.states:
            self.states["ema"].load_state_dict({})

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        run, only_weights = self._open_run(), last_step and self.last_save_model_only
        if last_step and self.last_save_in_hf:  # First, since a job that has its last step is done.
            self._save_last_step(curr_step)
        run.save(curr_step, self._weights if only_weights else self._everything, {}, self._keep)
        if last_step:
            run.client.wait()
        return True

    def _everything(self) -> dict[str, Any]:
        parts = {
            name: Flagged(one.state_dict(), 0 if name in _READ_IN_PLACE else abi.VIEW_COPY)
            for name, one in self._parts(self.states).items()
        }
        return self._model.collect() | parts | self._own_parts(with_loader=True)

    def _weights(self) -> dict[str, Any]:
        def cast(one: Any) -> Any:
            floating = torch.is_tensor(one) and one.is_floating_point()
            return one.to(self.export_dtype) if floating else one

        state = self._model.collect(edit=lambda model: {key: cast(model[key]) for key in model})
        return {"model": state["model"]} | self._own_parts(with_loader=False)

    def _own_parts(self, with_loader: bool) -> dict[str, Any]:
        position = Flagged(self._position.state(with_loader), abi.VIEW_COPY)
        return dict(zip(PARTS, (self._position.layout, position), strict=True))

    @staticmethod
    def _parts(states: dict[str, Any]) -> dict[str, Any]:
        """Those that are stored as they describe themselves, each under its own name."""
        return {name: one for name, one in states.items() if name not in ("model", ENGINE, LOADER)}

    def maybe_wait_for_saving(self) -> None:
        """Returns once the last save is durable, and raises its failure."""
        if self._run:
            self._run.client.wait()

    def _maybe_wait_for_staging(self) -> None:
        # An optimizer's step that is replayed from a CUDA graph runs no hook.
        if self._run:
            self._run.wait_captured()

    def _close(self) -> None:
        run, self._run = self._run, None
        if run:
            run.close()

    def _open_run(self) -> TrainerRun:
        if self._run is None:
            raise Error("the checkpoint manager is closed")
        return self._run
