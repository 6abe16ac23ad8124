"""DCP's StorageWriter, which is also its stager."""

from __future__ import annotations

import dataclasses
import io
import os
import uuid
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.distributed.checkpoint import (
    DefaultSavePlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageWriter,
)
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..._errors import InvalidArgument
from ..._group import Group
from ..._leaves import tensors
from ..._leaves.memory import Pieces
from ..._native import abi
from ..._native.report import Report
from ..._run import exit_hooks
from ..._run.client import RunClient
from ..._run.history import history_in
from ..._run.metrics import Metrics
from ..._run.options import OpenOptions, check_names, comparable, value_of
from ..._run.save_task import SaveTask
from ..._run.urls import Url, elsewhere, place_of, url_text
from ..._state.flatten import FlatState, Tree
from ..._state.paths import Key, join, segment
from . import futures, handover
from .storage_base import StorageBase, completed

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A Writer serves one save. The client behind it is kept, with its GPU buffers, for the next.
_staging_clients: dict[tuple[str, Hashable, Any], RunClient] = {}


def _nest(leaves: dict[tuple[Key, ...], Tree]) -> Tree:
    """DCP's paths have str keys for mappings, and ints for lists."""
    if () in leaves:
        return leaves[()]
    groups: dict[Key, dict[tuple[Key, ...], Tree]] = {}
    for (first, *rest), leaf in leaves.items():
        groups.setdefault(first, {})[tuple(rest)] = leaf
    kind = "list" if any(isinstance(key, int) for key in groups) else "dict"
    return [kind, {}, [[key, _nest(group)] for key, group in groups.items()]]


class _Staged(NamedTuple):
    """What DCP's own plan must agree with."""

    planner: type
    items: set[Any]
    rank_and_size: tuple[int, int]


def _flatten(plan: SavePlan, planner: SavePlanner, info: dict[str, Any]) -> FlatState:
    """DCP keeps one copy of whatever several ranks have, without comparing them."""
    flat, leaves = FlatState(), {}
    composites: dict[tuple[Key, ...], tuple[str, Pieces]] = {}
    places = plan.planner_data if isinstance(plan.planner_data, dict) else {}
    for item in plan.items:
        keys = tuple(places.get(item.index.fqn, (item.index.fqn,)))
        path = ""
        for key in keys:
            path = join(path, segment(key))
        data = planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            flat.add_blob(path, data.getvalue(), abi.VIEW_MAY_DIFFER)
            leaves[keys] = ["pickle", {}]
        else:
            assert item.tensor_data is not None
            shape, offset = tuple(item.tensor_data.size), tuple(item.tensor_data.chunk.offsets)
            if tensors.is_composite(data):
                _, pieces = composites.setdefault(keys, (path, Pieces(shape, data, [])))
                pieces.parts.append((data, offset))
                leaves[keys] = []  # It keeps its place in the order.
                continue
            array = tensors.describe(data, path)
            array.global_shape, array.offset = shape, offset
            leaves[keys] = flat.add_array(array, path, abi.VIEW_MAY_DIFFER)
    for keys, (path, pieces) in composites.items():
        whole = [part for part, _ in pieces.parts if tuple(part.shape) == pieces.shape]
        leaves[keys] = flat.add(whole[0] if whole else pieces, path, abi.VIEW_MAY_DIFFER)
    kind, _, *pairs = _nest(leaves)
    flat.finish([kind, info, *pairs])
    return flat


class Writer(StorageBase, StorageWriter, AsyncStager):
    """Writes one step, for `dcp.save` or `dcp.async_save`.

    Under `async_save` it is also the stager, and captures the state where it is. That happens
    before DCP plans, so give it `async_save`'s process group and planner too, if you pass those.
    The other arguments are those of `ckptd.open`.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        url: Url,
        step: int,
        *,
        overwrite: bool = False,
        metrics: Metrics | None = None,
        planner: SavePlanner | None = None,
        **options: Unpack[OpenOptions],
    ) -> None:
        check_names(options, OpenOptions)
        self._url, self._step, self._overwrite = url_text(url), step, overwrite
        self._metrics, self._save_id = metrics, str(uuid.uuid4())
        self._options, self._planner = options, planner
        self._history = history_in(self._url)
        self._task: SaveTask | None = None
        self._staged: _Staged | None = None
        self._finishes = True
        self._collectives = True
        exit_hooks.prepare()  # Here, since DCP may make all other calls from its own thread.

    @property
    def report(self) -> Report | None:
        """This rank's, once DCP has returned."""
        return self._task.result() if self._task else None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        group = Group(value_of(self._options, "group"))
        key = (self._url, comparable(self._options), group.process_group)
        if key not in _staging_clients:
            _staging_clients[key] = RunClient.open(self._url, self._options, reopens=True)
        client = _staging_clients[key]
        planner = self._planner or DefaultSavePlanner()
        planner.set_up_planner(state_dict, self.storage_meta(), group.rank == 0)
        plan = planner.create_local_plan()
        if not plan.usable:  # It says that the plan is as before.
            plan = planner.plan  # type: ignore[attr-defined]
        self._start(client, plan, planner, hold=group.rank == 0, copy=True)
        items = {item.index for item in plan.items}
        self._staged = _Staged(type(planner), items, (client.rank, client.world_size))
        return handover.Outline(state_dict)

    def synchronize_staging(self) -> None:
        """The state is captured once `stage` has returned."""

    def close(self) -> None:
        """A writer has no staging buffers of its own."""

    def storage_meta(self) -> StorageMeta:
        """The first call that DCP makes in a save."""
        self._watch_future()
        return StorageMeta(f"{self._url}@{self._step}", self._save_id)

    def __getstate__(self) -> dict[str, Any]:
        """DCP is sending the writer to another process, which will make the calls."""
        self._watch_future()
        if not (self._staged and self._task):
            return vars(self)
        handover.hand_over(self._url, self._task)
        return vars(self) | {"_task": None, "_options": {}, "_planner": None, "_metrics": None}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._collectives = kwargs.get("use_collectives", True)
        self._finishes = is_coordinator or not self._collectives

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return dataclasses.replace(plan, storage_data=place_of(self._url))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise elsewhere(self._url, rank)
        attempt = os.urandom(16)
        return [
            dataclasses.replace(plan, storage_data=(rank, len(plans), attempt))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        staged, self._staged = self._staged, None
        if staged:
            self._check_staged(staged, plan, planner)
        elif self._collectives:
            client = RunClient(self._url, self._options, *plan.storage_data, reopens=True)
            self._start(client, plan, planner, hold=self._finishes, copy=False)
        else:
            client = RunClient.open(self._url, self._options, reopens=True)
            self._start(client, plan, planner, hold=True, copy=False)
        return completed([WriteResult(item.index, _size(item), None) for item in plan.items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_meta = self.storage_meta()
        if self._task is None:
            metadata.storage_data = handover.Verdict(self._url, self._step)
            return
        self._task.commit()
        self._task.result()

    def _start(
        self, client: RunClient, plan: SavePlan, planner: SavePlanner, hold: bool, copy: bool
    ) -> None:
        meta = self.storage_meta()
        info = {"save_id": meta.save_id, "modules": meta.modules} if client.rank == 0 else {}
        task = client.start_save(
            lambda: _flatten(plan, planner, info),
            self._step,
            copy=copy,
            overwrite=self._overwrite,
            hold=hold,
            history=self._history,
            metrics=self._metrics,
        )
        task.wait_captured()
        if not copy:  # dcp.save raises the coordinator's failure on every rank.
            task.mark_seen()
        self._task = task
        if hold:  # DCP does not say when it has given up.
            weakref.finalize(self, task.stop)

    def _watch_future(self) -> None:
        staged = self._task if self._staged else None
        stop = staged.stop if staged and staged.held else None
        if futures.watch(self._url, self._step, stop) and staged:
            staged.mark_seen()  # From here on, the future answers for it.

    def _check_staged(self, staged: _Staged, plan: SavePlan, planner: SavePlanner) -> None:
        fault = None
        if type(planner) is not staged.planner or not staged.items.issuperset(
            item.index for item in plan.items
        ):
            fault = "planner"
        elif self._collectives and plan.storage_data[:2] != staged.rank_and_size:
            fault = "group"
        if fault:
            if self._task:
                self._task.cancel()
            raise InvalidArgument(
                f"async_save has another {fault} than its Writer; pass {fault}= to both"
            )


def _size(item: WriteItem) -> int:
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
