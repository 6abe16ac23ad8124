"""Checking a caller's arguments, and converting them to what the C ABI takes."""

import math
import operator
import os
import re
from datetime import timedelta
from typing import Any

from .._errors import InvalidArgument, InvalidType, quote


def count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidType(f"{what} must be an int, not {type(value).__name__}")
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
        raise InvalidType(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidArgument(f"{what} {quote(text)} has a NUL character")
    return text.encode(errors="surrogatepass")


def is_folder(url: str) -> bool:
    return url.startswith(("/", "~")) or re.match(r"\.\.?($|[/@])", url) is not None


def c_url(url: str) -> bytes:
    """A folder's path need not be UTF-8."""
    text = c_string(url, "the URL")
    return os.fsencode(url) if is_folder(url) else text


def c_path(file: str | os.PathLike[str] | None, what: str) -> bytes | None:
    """Absolute, since a token's file is read again, and the process may have moved by then."""
    if not isinstance(file, str | os.PathLike | None):
        raise InvalidType(f"{what} must be a path, not {type(file).__name__}")
    if file is None:
        return None
    path = os.fsencode(file)
    if not path or b"\0" in path:
        raise InvalidArgument(f"{what} is empty, or has a NUL character")
    return os.path.abspath(path) if os.path.exists(path) else path
