"""The keyword options of `ckptd.open`, which the adapters and arenas take too.

A function takes them as `**options: Unpack[OpenOptions]` and passes them on whole, so a new option
needs code only here, and a line in the docstring of `open`.
"""

import os
from collections.abc import Hashable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from .._group import WORLD
from .._native import abi
from .._native.arguments import c_path, c_string, count, milliseconds

File = str | os.PathLike[str] | None


class Credentials(TypedDict, total=False):
    token_file: File
    tls_ca: File
    tls_cert: File
    tls_key: File


class ConnectionOptions(Credentials, total=False):
    """How to reach the server. What only reads takes no others."""

    transport: str
    timeout: float | timedelta


class OpenOptions(ConnectionOptions, total=False):
    group: Any
    keep_last: int | None
    incremental: bool
    gpu_budget: int | None
    host_budget: int | None


# Any other is None.
_DEFAULTS: OpenOptions = {"transport": "auto", "timeout": 60.0, "group": WORLD, "incremental": True}


def check_names(given: Mapping[str, object], allowed: type[ConnectionOptions]) -> None:
    for name in given:
        if name not in allowed.__annotations__:
            known = ", ".join(sorted(allowed.__annotations__))
            raise TypeError(f"got an unexpected keyword argument {name!r}; the options are {known}")


def value_of(given: Mapping[str, object], name: str) -> Any:
    return given.get(name, _DEFAULTS.get(name))


def comparable(given: OpenOptions) -> Hashable:
    """Equal for options that mean the same, whatever their groups."""
    values = (value_of(given, name) for name in OpenOptions.__annotations__ if name != "group")
    return tuple(os.fspath(one) if isinstance(one, os.PathLike) else one for one in values)


def connection_fields(given: ConnectionOptions) -> dict[str, Any]:
    """The fields that ckpt_run_options and ckpt_arena_options both have."""
    return {
        "transport": c_string(value_of(given, "transport"), "the transport"),
        "timeout_ms": milliseconds(value_of(given, "timeout")),
        **{name: c_path(value_of(given, name), name) for name in Credentials.__annotations__},
    }


def run_fields(given: OpenOptions) -> dict[str, Any]:
    """Fields of ckpt_run_options."""
    keep_last = value_of(given, "keep_last")
    return {
        "keep_last": 0 if keep_last is None else count(keep_last, "keep_last"),
        "full_saves": not value_of(given, "incremental"),
        **connection_fields(given),
    }


def budget(given: OpenOptions, name: str) -> int:
    """A budget as ckpt_save_options takes it, where 0 means the default."""
    value = value_of(given, name)
    return 0 if value is None else count(value, name) or abi.NO_BUDGET
