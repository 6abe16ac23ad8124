"""The weight transfer backend "ckptd", which updates a running model from a run's steps.

vLLM's plan of a load says which box of each stored tensor goes where in the live weights. Those
get differences, in place. A tensor that its loader does more with is read whole, and given to that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from ..._errors import Error, InvalidArgument
from ..._group import Group
from ..._leaves import arrays
from ..._leaves.memory import Pieces
from ..._leaves.tensors import dtype_of
from ..._log import log
from ..._native.arguments import count
from ..._run.client import RunClient
from ..._run.options import ConnectionOptions
from ..._state.read_ahead import read_tensors
from ..._state.stored import Node, StoredState
from ..._state.update_plan import UpdatePlan
from .weights import own_tensors


@dataclasses.dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    url: str
    select: str = ""
    options: ConnectionOptions = dataclasses.field(default_factory=ConnectionOptions)
    fetch: int | None = None  # A step to start fetching, while the model goes on serving.


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    step: int


def _describe(root: Node) -> list[Any]:
    return [
        ParamMeta(name, dtype_of(node.info, name), node.shape)
        for name, node in root.children.items()
    ]


def _in_place(plan: Any, meta: Any) -> Pieces | None:
    """None if the stored bytes are not just what the live tensors hold."""
    dests = plan.get_dest(meta.name)
    if not dests or any(tensor.dtype != meta.dtype for _, tensor in dests):
        return None
    try:
        parts = [
            (tensor.view([end - start for start, end in box]), tuple(start for start, _ in box))
            for box, tensor in dests
        ]
    except RuntimeError:
        return None
    return Pieces(meta.shape, parts[0][0], parts)


class Engine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._source: InitInfo | None = None
        self._client: RunClient | None = None
        self._described: list[Any] = []
        self._plan: Any = None  # vLLM's, for those tensors. None if it cannot make one.
        self._pieces: dict[str, Pieces] = {}
        self._fetcher = ThreadPoolExecutor(1, "ckptd")
        self._ahead: Future[tuple[bytes, UpdatePlan]] | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._take_ahead()
        source = dataclasses.replace(init_info, fetch=None)
        if source != self._source:
            self._client = RunClient.open_reader(source.url, source.options)
            self._source = source
        if init_info.fetch is not None and self._pieces:
            self._ahead = self._fetcher.submit(self._fetch_ahead, init_info.fetch)

    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        ahead = self._take_ahead()
        with contextlib.ExitStack() as stack:
            stored, root = stack.enter_context(self._find(update_info.step))
            if _describe(root) != self._described:
                self._make_plan(root)
            if not (ahead and ahead[0] == stored.checkpoint.id and self._applies(ahead[1])):
                self._fetch(stored, root).apply()
            for name in self._pieces:
                for write in self._plan.entries[name].writes:
                    mark_loaded(self.model, ".".join(filter(None, (write.module, write.tensor))))
            rest = {
                name: node
                for name, node in root.children.items()
                if name not in self._pieces and (self._plan is None or self._plan.get_boxes(name))
            }
            root = dataclasses.replace(root, children=rest)
            tensors = read_tensors(stored, root, self.device, stack.pop_all())
        with contextlib.closing(tensors):
            if self._plan is None:
                self.model.load_weights(tensors)
            else:
                reload.load_planned(self.model, self._plan, tensors)

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._take_ahead()
        self._source = self._client = None

    @contextlib.contextmanager
    def _find(self, step: int) -> Iterator[tuple[StoredState, Node]]:
        if self._client is None or self._source is None:
            raise InvalidArgument('first call init_weight_transfer_engine, with a "url"')
        # The latest could differ between two of the model's workers.
        with self._client.find(count(step, "the step")) as stored:
            yield stored, own_tensors(stored, self._source.select)

    def _make_plan(self, root: Node) -> None:
        described = _describe(root)
        try:
            self._plan = reload.plan_loads(self.model, described)
        except RuntimeError as error:
            log(logging.WARNING, f"updates read whole tensors, since vLLM has no plan: {error}")
            self._plan = None
        found = {one.name: _in_place(self._plan, one) for one in described if self._plan}
        self._pieces = {name: pieces for name, pieces in found.items() if pieces}
        self._described = described

    def _fetch(self, stored: StoredState, root: Node) -> UpdatePlan:
        update = UpdatePlan(stored, root)
        for name, pieces in self._pieces.items():
            node = root.children[name]
            update.into(arrays.describe(pieces, node.path, written=True), node)
        update.fetch(Group(None), strict=False)
        return update

    def _fetch_ahead(self, step: int) -> tuple[bytes, UpdatePlan]:
        with self._find(step) as (stored, root):
            if _describe(root) != self._described:
                raise Error("the step has other tensors than the last")
            return stored.checkpoint.id, self._fetch(stored, root)

    def _take_ahead(self) -> tuple[bytes, UpdatePlan] | None:
        """If it has failed, the update fetches again, and reports what fails then."""
        ahead, self._ahead = self._ahead, None
        with contextlib.suppress(Error):
            return ahead.result() if ahead else None
        return None

    @staticmethod
    def _applies(update: UpdatePlan) -> bool:
        """Not if the start of the update has changed the weights, or the model has slept."""
        with contextlib.suppress(Error):
            update.apply()
            return True
        return False
