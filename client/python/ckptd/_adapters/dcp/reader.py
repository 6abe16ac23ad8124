"""DCP's StorageReader."""

from __future__ import annotations

import dataclasses
import io
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from ..._errors import Error, quote
from ..._leaves import tensors
from ..._native.checkpoint import Checkpoint
from ..._native.report import Report
from ..._run.client import RunClient
from ..._run.history import history_in
from ..._run.options import ConnectionOptions
from ..._state.paths import Key
from ..._state.restore_plan import RestorePlan
from ..._state.stored import ARRAYS, MAPPINGS, SEQUENCES, Node, StoredState
from .storage_base import StorageBase, completed

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Reader(StorageBase, StorageReader):
    """Reads a step, or the latest, for `dcp.load`. Raises NotFound if there is none.

    DCP pickles whatever is not a tensor. The reader opens only the pickles that
    `torch.load(weights_only=True)` takes. With `trust_pickles` it opens all, and then whoever can
    write to the run can run code in this process.
    """

    def __init__(
        self,
        url: str,
        step: int | None = None,
        *,
        trust_pickles: bool = False,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        if not isinstance(trust_pickles, bool):  # Or the string "false" would turn it on.
            raise TypeError(f"trust_pickles must be a bool, not {type(trust_pickles).__name__}")
        self._trust_pickles = trust_pickles
        self._client = RunClient.open_reader(url, options, reopens=True)
        self._history = history_in(url)
        # Here, since DCP would hide the exception of a later look-up.
        self._adopt(self._client.look_up(step))
        self.report: Report | None = None
        """This rank's, once DCP has returned."""

    @property
    def step(self) -> int:
        return self._stored.checkpoint.step

    def read_metadata(self) -> Metadata:
        described: dict[str, Any] = {}
        for name, (_, node) in self._leaves.items():
            described[name] = BytesStorageMetadata()
            if node.kind in ARRAYS:
                size = torch.Size(node.shape)
                whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                properties = TensorProperties(tensors.dtype_of(node.info, node.path))
                described[name] = TensorStorageMetadata(properties, size, [whole])
        return Metadata(described, {name: keys for name, (keys, _) in self._leaves.items()})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """A commit may have landed between the ranks' look-ups."""
        return [
            dataclasses.replace(plan, storage_data=self._stored.checkpoint.id) for plan in plans
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if plan.storage_data not in (None, self._stored.checkpoint.id):
            self._adopt(self._client.look_up(plan.storage_data))
        items = [(item, self._leaves[item.storage_index.fqn][1]) for item in plan.items]
        # These come first, so that no tensor has been written if a pickle is refused.
        values = self._read_values([one for one in items if one[0].type == LoadItemType.BYTE_IO])
        reading, targets = RestorePlan(self._stored, self._stored.root), []
        for item, node in items:
            if item.type == LoadItemType.BYTE_IO:
                continue
            targets.append((item, planner.resolve_tensor(item).detach()))
            array = tensors.describe(targets[-1][1], node.path)
            array.global_shape, array.offset = node.shape, tuple(item.storage_offsets)
            reading.into(array, node)
        self.report = reading.transfer()
        for item, tensor in targets:
            planner.commit_tensor(item, tensor)
        for item, value in values:
            planner.load_bytes(item, value)
        self._history.note_restored(self.step, self._stored.checkpoint.id)
        return completed(None)

    def _read_values(self, items: list[tuple[ReadItem, Node]]) -> list[tuple[ReadItem, io.BytesIO]]:
        reading = RestorePlan(self._stored, self._stored.root)
        values = [(item, node, reading.load(node, "cpu")) for item, node in items]
        if values:
            reading.transfer()
        return [(item, self._for_planner(node, value())) for item, node, value in values]

    def _for_planner(self, node: Node, value: Any) -> io.BytesIO:
        """A planner unpickles with no limits, so it gets stored bytes only if they are trusted."""
        if node.kind != "pickle":
            return _pickled(value)
        if self._trust_pickles:
            return io.BytesIO(value)
        try:
            return _pickled(torch.load(io.BytesIO(value), weights_only=True))
        except Exception as error:
            raise Error(
                f"{quote(node.path)} is a pickle that torch.load(weights_only=True) does not take; "
                "allow its classes with torch.serialization.add_safe_globals, or if you trust all "
                f"who can write to {self._client.url}, pass trust_pickles=True to the Reader"
            ) from error

    def _adopt(self, checkpoint: Checkpoint) -> None:
        self._stored = StoredState(checkpoint, 0, 1)
        self._leaves: dict[str, tuple[tuple[Key, ...], Node]] = {}
        self._index(self._stored.root, ())

    def _index(self, node: Node, keys: tuple[Key, ...]) -> None:
        if node.kind in MAPPINGS + SEQUENCES:
            for child in node.children.values():
                self._index(child, (*keys, str(child.key) if node.kind in MAPPINGS else child.key))
        elif node.kind != "per_rank":
            self._leaves[".".join(map(str, keys))] = keys, node


def _pickled(value: object) -> io.BytesIO:
    """The one form in which planners take a value."""
    data = io.BytesIO()
    torch.save(value, data)
    data.seek(0)
    return data
