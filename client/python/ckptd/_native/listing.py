"""What a listing tells of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from . import abi
from .interrupts import call_abandonable
from .library import check


@dataclass(frozen=True)
class CheckpointInfo:
    """One of a run's checkpoints."""

    run: str
    step: int
    id: str
    created: datetime
    pinned: bool
    metrics: dict[str, float]
    bytes: int
    writer: str
    damaged: bool
    best: bool  # By the keep_best of the run's last save.
    archived: bool
    only_archived: bool


def take_listing(call: Callable[[Any], int | None]) -> list[CheckpointInfo]:
    """`call` gets a ckpt_info_fn, and returns a ckpt_error."""
    found = []

    def visit(_context: object, pointer: Any) -> None:
        c = pointer.contents
        found.append(
            CheckpointInfo(
                run=c.run.decode(),
                step=c.step,
                id=bytes(c.id).hex(),
                created=datetime.fromtimestamp(c.created_unix_ms / 1000, timezone.utc),
                pinned=bool(c.pinned),
                metrics={one.name.decode(): one.value for one in c.metrics[: c.metric_count]},
                bytes=c.bytes,
                writer=c.writer.decode(errors="replace"),
                damaged=bool(c.damaged),
                best=bool(c.best),
                archived=bool(c.archived),
                only_archived=bool(c.only_archived),
            )
        )

    visitor = abi.InfoFn(visit)
    call_abandonable(lambda: check(call(visitor)))
    return found
