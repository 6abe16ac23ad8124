"""Tensors in a temporary file, for writers and readers that need a whole state at once."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from .._errors import make_error, quote

_ALIGNMENT = 64


def _room(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class Scratch:
    """The kernel can write its pages out, so it needs no more memory than there is."""

    def __init__(self, folder: Path, tensors: Iterable[tuple[Sequence[int], torch.dtype]]) -> None:
        size = max(1, sum(_room(shape, dtype) for shape, dtype in tensors))
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)  # Or a full disk would be a SIGBUS.
            except OSError as error:
                raise make_error(
                    "no_space",
                    f"{quote(str(folder))} has no room for a temporary file of {size} bytes: "
                    f"{error.strerror}",
                ) from None
            self._memory = mmap.mmap(file.fileno(), size)
        self._used = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Each has a storage of its own."""
        if (count := math.prod(shape)) == 0:
            return torch.empty(shape, dtype=dtype)
        offset, self._used = self._used, self._used + _room(shape, dtype)
        return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset).view(shape)
