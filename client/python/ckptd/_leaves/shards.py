"""Which boxes of a whole tensor a rank holds. It is arithmetic on shapes alone."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from .._native.views import Shape

_Ranges = list[range]


class Box(NamedTuple):
    size: Shape
    offset: Shape  # In the whole tensor.
    local_offset: Shape


def _chunk(ranges: _Ranges, count: int, which: int) -> _Ranges:
    """As `torch.chunk` would cut the ranges' indices, taken one after another."""
    length = -(-sum(map(len, ranges)) // count)
    start, cut = length * which, []
    for one in ranges:
        cut.append(one[max(start, 0) : max(start + length, 0)])
        start -= len(one)
    return [one for one in cut if one]


def _joined(ranges: _Ranges) -> _Ranges:
    joined: _Ranges = []
    for one in ranges:
        start = joined.pop().start if joined and joined[-1].stop == one.start else one.start
        joined.append(range(start, one.stop))
    return joined


def _held(length: int, cuts: list[tuple[int, int, int]]) -> _Ranges:
    """Each cut is a number of ranks, this rank's place among them, and a split factor or 0."""
    counts = [count for count, _, _ in cuts]
    # FSDP2 over tensor parallelism marks its shards as strided: they are cut last, not first.
    if all(factor in (0, math.prod(counts[at + 1 :])) for at, (_, _, factor) in enumerate(cuts)):
        order = [cut for cut in cuts if not cut[2]] + [cut for cut in reversed(cuts) if cut[2]]
        cuts = [(count, place, 0) for count, place, _ in order]
    ranges = [range(length)]
    for count, place, factor in cuts:
        splits = [_chunk(ranges, factor or 1, at) for at in range(factor or 1)]
        ranges = [one for split in splits for one in _chunk(split, count, place)]
    return _joined(ranges)


@functools.lru_cache(maxsize=4096)
def boxes_of_placements(shape: Shape, mesh: Shape, place: Shape, placements: Any) -> list[Box]:
    """Of a DTensor. None of them is empty."""
    per_dim = []
    for dim, length in enumerate(shape):
        cuts = [
            (mesh[axis], place[axis], int(getattr(placement, "split_factor", 0)))
            for axis, placement in enumerate(placements)
            if getattr(placement, "dim", None) == dim
        ]
        ranges = [one for one in _held(length, cuts) if one]
        starts = itertools.accumulate(map(len, ranges), initial=0)
        per_dim.append([(len(one), one.start, at) for one, at in zip(ranges, starts, strict=False)])
    return [
        Box(*(tuple(side[field] for side in sides) for field in range(3)))
        for sides in itertools.product(*per_dim)
    ]


def boxes_of_range(shape: Shape, start: int, stop: int) -> list[tuple[Shape, Shape]]:
    """The sizes and offsets of the boxes that make up a range of row-major elements, in order."""
    if start >= stop:
        return []
    if not shape:
        return [((), ())]
    row = math.prod(shape[1:])

    def within(index: int) -> list[tuple[Shape, Shape]]:
        inner = boxes_of_range(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
        return [((1, *size), (index, *offset)) for size, offset in inner]

    first, last = -(-start // row), stop // row  # The whole rows.
    if first > last:
        return within(last)
    whole = [((last - first, *shape[1:]), (first, *(0,) * len(shape[1:])))] if last > first else []
    return (within(first - 1) if start % row else []) + whole + (within(last) if stop % row else [])
