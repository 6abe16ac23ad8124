"""verl's checkpoint engine, which passes weights from the actor to the rollout workers.

Every rank of the actor is handed all tensors, one at a time. Each keeps a share, and together they
save those as the run's next step. verl's own step may repeat or be missing, so it is only a metric.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from .._errors import InvalidArgument, Unavailable
from .._run.client import RunClient
from .._run.options import OpenOptions, check_names
from .._run.run import Run

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Engine(CheckpointEngine):  # type: ignore[misc]
    """It takes the options of `ckptd.open` too.

    Args:
        cache: the device on which a rollout worker keeps all weights, so that it reads only
            differences. By default it keeps none, and reads all.
        wait: the most seconds that a rollout worker waits for the actor's save.
    """

    def __init__(
        self,
        bucket_size: int,
        url: str,
        is_master: bool = False,
        cache: str | None = None,
        wait: float = 1800,
        **options: Unpack[OpenOptions],
    ) -> None:
        check_names(options, OpenOptions)
        if "group" in options:
            raise InvalidArgument("verl chooses the group")
        self._url, self._is_master, self._cache, self._wait = url, is_master, cache, wait
        self._options: OpenOptions = {"deltas": True, **options}
        self._attempt = os.urandom(16)
        self._place: tuple[int, int, bytes] | None = None
        self._weights: dict[str, torch.Tensor] = {}

    def prepare(self) -> dict[str, Any]:
        if not self._is_master:
            return {}
        with Run(RunClient(self._url, self._options, 0, 1, self._attempt)) as run:
            return {"step": (run.latest() or 0) + 1, "attempt": self._attempt}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        step, attempt = metadata[0]["step"], metadata[0]["attempt"]
        actors = [(rank, actor_wg_world_size, attempt) for rank in range(actor_wg_world_size)]
        return (
            {"step": [step] * actor_wg_world_size, "place": actors},
            {"step": [step] * rollout_world_size, "place": [(0, 1, attempt)] * rollout_world_size},
        )

    def init_process_group(self, step: int, place: tuple[int, int, bytes]) -> None:
        """The handle lasts from one step to the next, since it has the references."""
        self._step = step
        if place != self._place:
            self._run = Run(RunClient(self._url, self._options, *place))
            self._place = place

    def finalize(self) -> None:
        """Nothing is made for one step alone."""

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        loads = [0] * self._run.world_size
        own = {}
        for name, tensor in weights:
            rank = loads.index(min(loads))
            loads[rank] += tensor.nbytes
            if rank == self._run.rank:  # The next tensor may come in the same memory.
                own[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        metrics = None if global_steps is None else {"global_steps": global_steps}
        report = self._run.save(own, self._step, metrics=metrics)
        return {"ckptd/seconds": report.seconds, "ckptd/bytes_on_link": report.bytes_on_link}

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with contextlib.closing(self._run.follow(self._step - 1, timeout=self._wait)) as steps:
            if await asyncio.to_thread(next, steps, None) is None:
                raise Unavailable(f"the actor has not saved {self._url}@{self._step} in time")
            if self._cache is None:
                tensors: Iterable[tuple[str, Any]] = self._run.tensors(self._step, device=device)
            elif self._weights:
                self._run.fetch(self._weights, self._step).apply()
                tensors = self._weights.items()
            else:
                self._weights = self._run.load(self._step, device=self._cache)
                tensors = self._weights.items()
            for name, tensor in tensors:
                yield name, tensor.to(device)


CheckpointEngineRegistry.register("ckptd")(Engine)
