"""DCP's StorageReader."""

from __future__ import annotations

import dataclasses
import io
import uuid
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
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from ..._errors import InvalidType
from ..._leaves import composites, tensors
from ..._leaves.memory import Pieces
from ..._leaves.pickles import open_pickle
from ..._native.checkpoint import Checkpoint
from ..._native.report import Report
from ..._run.client import RunClient
from ..._run.history import history_in
from ..._run.options import ConnectionOptions
from ..._run.urls import Url
from ..._state.casts import Casts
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
        url: Url,
        step: int | None = None,
        *,
        trust_pickles: bool = False,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        if not isinstance(trust_pickles, bool):  # Or the string "false" would turn it on.
            raise InvalidType(f"trust_pickles must be a bool, not {type(trust_pickles).__name__}")
        self._trust_pickles = trust_pickles
        self._load_id = str(uuid.uuid4())
        self._client = RunClient.open_reader(url, options, reopens=True)
        self._history = history_in(self._client.url)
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
            if shards := _shards(node):
                chunks = [
                    ChunkStorageMetadata(torch.Size(offset), torch.Size(_shape(shard)))
                    for offset, shard in shards.items()
                ]
                properties = TensorProperties(tensors.dtype_of(node.info, node.path))
                described[name] = TensorStorageMetadata(
                    properties, torch.Size(_shape(node)), chunks
                )
        info = self._stored.root.info
        meta = StorageMeta(
            f"{self._client.url}@{self.step}",
            info.get("save_id", self._stored.checkpoint.id.hex()),
            self._load_id,
            info.get("modules", []),
        )
        places = {name: keys for name, (keys, _) in self._leaves.items()}
        return Metadata(described, places, storage_meta=meta)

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
        reading, targets, copies = RestorePlan(self._stored, self._stored.root), [], []
        casts = Casts(reading, self._stored)
        for item, node in items:
            if item.type == LoadItemType.BYTE_IO:
                continue
            target = planner.resolve_tensor(item).detach()
            targets.append((item, target))
            node = _shards(node)[tuple(item.storage_index.offset or (0,) * len(item.lengths))]
            if node.kind not in ARRAYS or tensors.is_composite(target):
                copies.append((item, target, reading.load(node, "cpu")))
                continue
            box = Pieces(node.shape, target, [(target, tuple(item.storage_offsets))])
            if target.dtype == tensors.dtype_of(node.info, node.path):
                reading.into(tensors.describe(box, node.path), node)
            else:
                casts.add(box, [node])
        self.report = casts.carry_out(reading.transfer())
        for (
            item,
            target,
            value,
        ) in copies:  # Only a subclass itself knows how to cut and convert it.
            target.copy_(
                tensors.narrow(value().to(target.device), item.storage_offsets, item.lengths)
            )
        for item, tensor in targets:
            planner.commit_tensor(item, tensor)
        for item, data in values:
            planner.load_bytes(item, data)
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
        remedy = (
            f", or if you trust all who can write to {self._client.url}, pass "
            "trust_pickles=True to the Reader"
        )
        return _pickled(open_pickle(value, node.path, remedy))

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


def _shape(node: Node) -> tuple[int, ...]:
    return node.shape if node.entry else tuple(node.info["shape"])


def _shards(node: Node) -> dict[tuple[int, ...], Node]:
    """By their offsets. Nothing for what DCP does not take to be a tensor."""
    if node.layout == "shards":
        return {composites.shard_offset(one.key): one for one in node.children.values()}
    if node.kind in ARRAYS or node.layout == "subclass":
        return {(0,) * len(_shape(node)): node}
    return {}


def _pickled(value: object) -> io.BytesIO:
    """The one form in which planners take a value."""
    data = io.BytesIO()
    torch.save(value, data)
    data.seek(0)
    return data
