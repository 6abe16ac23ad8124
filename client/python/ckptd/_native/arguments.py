"""Checking a caller's arguments, and converting them to what the C ABI takes."""

import math
import operator
import os
from datetime import timedelta
from typing import Any

from .._errors import InvalidArgument, quote


def count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    number = operator.index(value)
    if not 0 <= number < 2**63:
        raise InvalidArgument(f"{what} is {number}; it must be from 0 to 2**63 - 1")
    return number


def milliseconds(timeout: float | timedelta) -> int:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds > 0:
        raise InvalidArgument(f"timeout is {timeout}; it must be a positive number of seconds")
    return math.ceil(min(seconds, 1e9) * 1000)


def c_string(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidArgument(f"{what} {quote(text)} has a NUL character")
    return text.encode(errors="surrogatepass")


def c_path(file: str | os.PathLike[str] | None, what: str) -> bytes | None:
    """Absolute, since a token's file is read again, and the process may have moved by then."""
    if not isinstance(file, str | os.PathLike | None):
        raise TypeError(f"{what} must be a path, not {type(file).__name__}")
    if file is None:
        return None
    path = os.fsencode(file)
    if not path or b"\0" in path:
        raise InvalidArgument(f"{what} is empty, or has a NUL character")
    return os.path.abspath(path) if os.path.exists(path) else path
