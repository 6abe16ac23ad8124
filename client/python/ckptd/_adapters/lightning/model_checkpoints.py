"""Lightning's ModelCheckpoint callbacks, which go on deciding when to save and what to keep.

Their paths become URL@STEP. They write and remove no file.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch

from ..._errors import InvalidArgument
from ..._trainers.hooks import wrapped
from ..._trainers.retention import Keep

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_UNLIMITED = "ckptd_unlimited_steps"


def model_checkpoints(trainer: Any) -> list[Any]:
    found = [one for one in trainer.checkpoint_callbacks if hasattr(one, "best_k_models")]
    if any(getattr(one, "save_on_exception", False) for one in found):
        raise InvalidArgument(
            "an exception may strike one rank alone, in mid-step, so ckptd cannot save then; drop "
            "save_on_exception, and set train_time_interval or every_n_train_steps"
        )
    return found


class ModelCheckpoints:
    def __init__(self, trainer: Any, url: str, stack: contextlib.ExitStack) -> None:
        self._trainer, self._url, self._all = trainer, url, model_checkpoints(trainer)
        self.asked = False  # For a save that has not begun yet.
        self._unlimited: set[int] = set()  # Steps of those that keep all, and list none.
        self.weights_only = bool(self._all) and all(one.save_weights_only for one in self._all)
        stack.enter_context(wrapped(trainer, "save_checkpoint", self._save))
        for one in self._all:
            one.save_last = bool(one.save_last)  # In place of a link.
            stack.enter_context(wrapped(one, "format_checkpoint_name", lambda *_, **__: self._path))
            stack.enter_context(wrapped(one, "file_exists", lambda *_: False))
            stack.enter_context(wrapped(one, "_remove_checkpoint", lambda *_: None))

    def state(self) -> dict[str, Any]:
        """To add to Lightning's dict."""
        return {_UNLIMITED: sorted(self._unlimited)}

    def adopt(self, checkpoint: dict[str, Any], forked: bool) -> None:
        """Makes their stored states fit this job, whose folder and URL may be others."""

        def moved(path: str) -> str:
            found = re.search("@[0-9]+$", path)
            return self._url + found[0] if found else path

        states, step = checkpoint.get("callbacks", {}), checkpoint["global_step"]
        self._unlimited.update(() if forked else checkpoint.get(_UNLIMITED, ()))
        for one in self._all:
            if forked:  # Those steps are another run's.
                states.pop(one.state_key, None)
            elif state := states.get(one.state_key):
                state |= {name: moved(state[name]) for name in _PATHS}
                scores = state["best_k_models"]
                state["best_k_models"] = {moved(path): scores[path] for path in scores}
                state["dirpath"] = one.dirpath
            one._last_global_step_saved = step

    def keep(self) -> Keep:
        paths = [
            path
            for one in self._all
            for path in (*one.best_k_models, one.best_model_path, one.last_model_path)
        ]
        prefix = f"{self._url}@"
        unlimited = all(one.save_top_k == -1 for one in self._all)
        # If one of the best is lost, the next in rank stays for it.
        best = [
            (one.save_top_k, one.monitor, one.mode == "max")
            for one in self._all
            if one.monitor and one.save_top_k > 0
        ]
        steps = [int(path.removeprefix(prefix)) for path in paths if path.startswith(prefix)]
        return Keep(None, best, steps) if unlimited else Keep(1, best, {*steps, *self._unlimited})

    def metrics(self) -> dict[str, Any]:
        """The monitored ones by which this step has been ranked. Others may be of earlier steps."""
        return {
            one.monitor: torch.as_tensor(one.best_k_models[self._path]).item()
            for one in self._all
            if self._path in one.best_k_models
        }

    @property
    def _path(self) -> str:
        return f"{self._url}@{self._trainer.global_step}"

    def _save(self, write: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """The user's own calls name a file, and get one."""
        if filepath == self._path:
            self.asked = True
            if any(one.save_top_k == -1 and one.best_model_path == filepath for one in self._all):
                self._unlimited.add(self._trainer.global_step)
        else:
            write(filepath, *args, **kwargs)
