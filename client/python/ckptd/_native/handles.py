"""The owner of a C handle."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any


class Handle:
    """Frees a C handle once no thread refers to it."""

    def __init__(self, free: Callable[[Any], None], pointer: int | None = None) -> None:
        self._as_parameter_ = ctypes.c_void_p(pointer)
        self._free = free

    @property
    def out(self) -> Any:
        return ctypes.byref(self._as_parameter_)

    def __del__(self) -> None:
        self._free(self._as_parameter_)
