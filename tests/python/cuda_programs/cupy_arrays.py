"""Mixes integers for ever, and keeps giving memory back. With `managed`, some of it is that."""

import itertools
import sys

import cupy

state = cupy.arange(1 << 25, dtype=cupy.uint64)
sums = cupy.zeros(1 << 20, dtype=cupy.uint64)
if "managed" in sys.argv:
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        sums = sums.copy()
for count in itertools.count():
    state = cupy.roll(state, 12345) * cupy.uint64(6364136223846793005) + (state >> cupy.uint64(29))
    sums += state[: sums.size]
    print(int(sums.sum()), flush=True)
    if count % 7 == 0:
        cupy.get_default_memory_pool().free_all_blocks()
