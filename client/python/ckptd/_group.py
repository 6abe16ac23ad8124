"""The few collectives that opening and restoring need. Saves use none.

They run on the caller's thread, and carry plain tensors rather than pickles.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from ._errors import Error, InvalidArgument, make_error


class World:
    """The default of `group=`: torch.distributed's world, if there is one."""

    def __repr__(self) -> str:
        return "WORLD"


WORLD: Any = World()


class Group:
    def __init__(self, group: Any) -> None:
        """`group` is a ProcessGroup, WORLD, or None for a process that is alone."""
        self._dist: Any = sys.modules.get("torch.distributed")
        if group is WORLD:
            started = self._dist and self._dist.is_available() and self._dist.is_initialized()
            group = self._dist.group.WORLD if self._dist and started else None
        self.process_group = group
        self.rank, self.size = 0, 1
        if group is not None:
            if not (self._dist and isinstance(group, self._dist.ProcessGroup)):
                raise InvalidArgument(
                    f"group is {group!r}, not a process group that this rank is in"
                )
            self.rank, self.size = group.rank(), group.size()

    def _largest(self, numbers: list[int], dtype: str) -> list[int]:
        if self.size == 1 or not numbers:
            return numbers
        import torch

        device = "cpu" if "cpu:" in self._dist.get_backend_config(self.process_group) else "cuda"
        tensor = torch.tensor(numbers, dtype=getattr(torch, dtype), device=device)
        work = self._dist.all_reduce(tensor, self._dist.ReduceOp.MAX, self.process_group, True)
        began = time.monotonic()
        while not work.is_completed():  # Its own wait would not let Ctrl-C through.
            time.sleep(min(0.02, (time.monotonic() - began) / 4))
        work.wait()
        return tensor.tolist()

    def any_of(self, flags: list[bool]) -> list[int]:
        return self._largest([int(flag) for flag in flags], "uint8")

    def share(self, data: bytes, size: int) -> bytes:
        """One rank gives `size` bytes, and the others none."""
        return bytes(self._largest(list(data.ljust(size, b"\0")), "uint8"))

    def broadcast(self, data: bytes) -> bytes:
        """Gives every rank the data of rank 0."""
        data = b"" if self.rank else data
        return self.share(data, self._largest([len(data)], "int64")[0])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            code = error.code if isinstance(error, Error) else Error.code
            self._first_failure(json.dumps([code, f"rank {self.rank}: {error}"[:4000]]).encode())
            raise
        if failure := self._first_failure(b""):
            raise make_error(*json.loads(failure))

    def _first_failure(self, own: bytes) -> bytes:
        first, size = self._largest([self.size - self.rank if own else 0, len(own)], "int64")
        return self.share(own if first == self.size - self.rank else b"", size).rstrip(b"\0")
