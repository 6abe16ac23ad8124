"""Going on at the batch after a checkpoint's, with the same random numbers.

Lightning itself starts a loader anew in mid-epoch, and restores no generator. A loader draws its
order and its workers' seeds when its iterator is made and at its first batch. So a checkpoint has
the generators of those two moments, and a resume draws the same again and skips what was used.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..._log import log
from ..._trainers.hooks import wrapped
from ..._training import rng

_Moment = tuple[list[Any], list[bytes]]  # The process's generators, and the loaders' own.


class Position:
    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._generators: list[torch.Generator] = []
        self._in_use = False
        self._moments: dict[str, _Moment] = {}
        self._stored: dict[str, Any] | None = None  # Until the first batch after a resume.
        self._epoch_over = False
        for owner, name, wrapper in (
            (trainer.strategy, "process_dataloader", self._take_loader),
            (trainer.strategy, "on_train_start", self._start_training),
            (self._loop.epoch_loop, "reset", self._reset_epoch),
            (self._loop.epoch_loop, "on_run_start", self._start_epoch),
        ):
            stack.enter_context(wrapped(owner, name, wrapper))

    def state(self, loops: dict[str, Any]) -> dict[str, Any]:
        """This rank's. Lightning would give every rank the loaders' states of rank 0."""
        loaders = loops["fit_loop"]["state_dict"].get("combined_loader")
        made = self._loop._last_train_dl_reload_epoch
        return {**self._moments, "saved": self._now(), "loaders": loaders, "made_in_epoch": made}

    def resume(self, stored: dict[str, Any] | None, epoch_over: bool) -> None:
        """Once the loops are restored. `stored` is None on another number of ranks."""
        self._stored, self._epoch_over = stored or {}, epoch_over
        if self._loop._combined_loader is not None:  # As `estimated_stepping_batches` makes it.
            self._loop._data_fetcher.teardown()
            self._loop._combined_loader, self._generators = None, []
        if stored and stored["loaders"]:
            self._loop._combined_loader_states_to_load = stored["loaders"]

    def _now(self) -> _Moment:
        return rng.get_state(), [one.get_state().numpy().tobytes() for one in self._generators]

    def _go_to(self, name: str) -> None:
        if moment := (self._stored or {}).get(name):
            rng.set_state(moment[0])
            for generator, state in zip(self._generators, moment[1], strict=False):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def _take_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        """The first epoch's iterator is made just after this."""
        if self._trainer.training:
            if self._in_use:  # The loaders are being made anew.
                self._generators, self._in_use = [], False
            for owner in (loader, getattr(loader, "sampler", None)):
                generator = getattr(owner, "generator", None)
                if isinstance(generator, torch.Generator) and generator not in self._generators:
                    self._generators.append(generator)
            self._go_to("iterator")
            self._moments["iterator"] = self._now()
        return process(loader)

    def _start_training(self, start: Callable[[], None]) -> None:
        start()
        self._in_use = True
        if self._stored is not None and self._epoch_over:
            self._arrive()

    def _reset_epoch(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            if self._stored is not None:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
            reset()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        loaders = self._loop._combined_loader.flattened
        replay = self._stored is not None and not any(hasattr(one, "state_dict") for one in loaders)
        if self._trainer.current_epoch > 0:
            self._go_to("iterator")
            self._moments["iterator"] = self._now()
            if replay:
                iter(fetcher)
        start(fetcher)
        self._in_use = True
        self._go_to("first_batch")
        self._moments["first_batch"] = self._now()
        if replay:
            self._skip(fetcher, self._loop.epoch_loop.batch_progress.current.ready)
        if self._stored is not None:
            self._arrive()

    def _skip(self, fetcher: Any, count: int) -> None:
        if self._trainer.is_global_zero:
            log(logging.INFO, f"reading past the {count} batches that this epoch has had")
        fetcher.fetched -= count
        # A step that takes the iterator itself gets it from this attribute.
        source = getattr(fetcher, "iterator_wrapper", None) or fetcher
        for _ in range(count):
            next(source, None)

    def _arrive(self) -> None:
        """The checkpoint was saved between two batches, so the loops have nothing to make up."""
        self._go_to("saved")
        if self._stored:
            self._loop._last_train_dl_reload_epoch = self._stored["made_in_epoch"]
        self._stored = None
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()
