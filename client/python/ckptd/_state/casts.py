"""Reading tensors into memory of another dtype, by way of a bounded amount of host memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import Mismatch, quote
from .._leaves import tensors
from .._leaves.memory import Pieces
from .._native.report import Report
from .load_plan import LoadPlan
from .stored import Node, StoredState

# Or one tensor's size, if that is more.
_BATCH_BYTES = 256 << 20

_Cast = tuple[Pieces, list[Node]]  # A tied weight may be stored under several names.


def _copy(source: torch.Tensor, target: torch.Tensor, path: str) -> None:
    cast = source.to(target.dtype)
    floats = source.is_floating_point() and cast.is_floating_point()
    if floats and torch.finfo(cast.dtype).max < (largest := torch.finfo(source.dtype).max):
        # A mask's "lowest number" means minus infinity anyway.
        ordinary = source.abs() < largest if source.element_size() > 1 else None
        if ordinary is not None and (ordinary & ~cast.to(source.dtype).isfinite()).any():
            raise Mismatch(
                f"{quote(path)} has values that are too large for {cast.dtype}; give the model a "
                "wider dtype. Its weights are partly overwritten"
            )
    target.detach().copy_(cast)


class Casts:
    """They are carried out after the plan's own transfer."""

    def __init__(self, plan: LoadPlan, stored: StoredState) -> None:
        self._plan, self._stored = plan, stored
        self._casts: list[_Cast] = []

    def add(self, target: Any, nodes: list[Node]) -> None:
        """`target` is a tensor or Pieces, of the nodes' shape."""
        tensors.describe(target, nodes[0].path)  # It refuses what cannot be written.
        self._casts.append((tensors.pieces_of(target, nodes[0].path), nodes))
        for node in nodes:
            self._plan.claim(node)

    def carry_out(self, report: Report) -> Report:
        """Adds to the report of the plan's transfer."""
        for batch in self._batches():
            part = self._read(batch)
            summed = ("bytes", "bytes_sent", "bytes_staged", "seconds")
            report = dataclasses.replace(
                part,
                missing=report.missing,
                unread=report.unread,
                **{name: getattr(report, name) + getattr(part, name) for name in summed},
            )
        return report

    def _batches(self) -> Iterator[list[_Cast]]:
        batch: list[_Cast] = []
        total = 0
        for target, nodes in self._casts:
            itemsize = tensors.dtype_of(nodes[0].info, nodes[0].path).itemsize
            size = sum(part.numel() for part, _ in target.parts) * itemsize
            if batch and total + size > _BATCH_BYTES:
                yield batch
                batch, total = [], 0
            batch.append((target, nodes))
            total += size
        if batch:
            yield batch

    def _read(self, batch: list[_Cast]) -> Report:
        plan, arrived = LoadPlan(self._stored, self._stored.root), []
        for target, nodes in batch:
            info, path = nodes[0].info, nodes[0].path
            for part, offset in target.parts:
                buffer = tensors.allocate(info, tuple(part.shape), "cpu", path)
                for node in nodes:
                    plan.into(
                        tensors.describe(Pieces(target.shape, buffer, [(buffer, offset)]), path),
                        node,
                    )
                arrived.append((buffer, part, path))
        report = plan.transfer()
        for buffer, part, path in arrived:
            _copy(buffer, part, path)
        return report
