"""A checkpoint's tensors one after another, with the next batch read while the last is used."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._native.interrupts import cancelling_progress, result_of
from .._native.library import lib
from .._native.views import dtype_code
from .load_plan import Boxes, Deferred, LoadPlan
from .paths import join
from .stored import ARRAYS, Node, StoredState

_BATCH_BYTES = 512 << 20
_BATCH_TENSORS = 16384

_Named = tuple[str, Node]


def _tensors_in(node: Node, name: str, plan: LoadPlan) -> Iterator[_Named]:
    if node.kind == "per_rank":
        if own := plan.own(node, node.info["on_resize"]):
            yield from _tensors_in(own, name, plan)
    elif node.kind in (*ARRAYS, "composite"):
        yield name or node.path.rpartition("/")[2], node
    else:
        for part, child in node.children.items():
            yield from _tensors_in(child, join(name, part), plan)


def _size(node: Node) -> int:
    if node.entry is None:
        return sum(map(_size, node.children.values()))
    bits: int = lib.ckpt_dtype_bits(dtype_code(node.entry.dtype))
    return math.prod(node.entry.shape) * bits // 8


def _batches(tensors: list[_Named]) -> Iterator[list[_Named]]:
    batch: list[_Named] = []
    total = 0
    for named in tensors:
        size = _size(named[1])
        if batch and (total + size > _BATCH_BYTES or len(batch) == _BATCH_TENSORS):
            yield batch
            batch, total = [], 0
        batch.append(named)
        total += size
    if batch:
        yield batch


def read_tensors(
    stored: StoredState,
    root: Node,
    device: Any,
    cleanup: contextlib.ExitStack,
    boxes: dict[str, Boxes] | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Closes `cleanup` when the result ends, is closed or is dropped.

    A tensor that is listed in `boxes` has its values only there.
    """
    stop, progress = cancelling_progress()

    # The memory is allocated by the caller's thread, and so on its stream and from its pool.
    def start(
        batch: list[_Named], reader: ThreadPoolExecutor
    ) -> tuple[Future[None], deque[tuple[str, Deferred]]]:
        plan = LoadPlan(stored, root)
        values = deque(
            (
                name,
                plan.load_boxes(node, device, boxes[name])
                if boxes and name in boxes
                else plan.load(node, device),
            )
            for name, node in batch
        )
        return reader.submit(plan.for_another_thread(progress)), values

    def generate() -> Generator[Any, None, None]:
        with cleanup, ThreadPoolExecutor(1, "ckptd") as reader:
            try:
                batches = _batches(list(_tensors_in(root, "", LoadPlan(stored, root))))
                started = (start(batch, reader) for batch in batches)
                ahead = next(started, None)
                yield None
                while ahead:
                    (read, values), ahead = ahead, next(started, None)
                    result_of(read)
                    while values:
                        yield values[0][0], values.popleft()[1]()
            finally:
                stop.set()

    generator = generate()
    next(generator)  # Errors show at the call, and from here on dropping it cleans up.
    return generator
