"""The keyword options of `ckptd.open`, which the adapters and arenas take too.

A function takes them as `**options: Unpack[OpenOptions]` and passes them on whole, so a new option
needs code only here, and a line in the docstring of `open`.
"""

import os
from collections.abc import Hashable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from .._errors import InvalidArgument, InvalidType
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
    keep_every: int | None
    keep_best: tuple[int, str, str] | None
    incremental: bool
    deltas: bool
    compression: str
    gpu_budget: int | None
    host_budget: int | None


# Any other is None.
_DEFAULTS: OpenOptions = {
    "transport": "auto",
    "timeout": 60.0,
    "group": WORLD,
    "incremental": True,
    "deltas": False,
    "compression": "auto",
}


def check_names(given: Mapping[str, object], allowed: type[ConnectionOptions]) -> None:
    for name in given:
        if name not in allowed.__annotations__:
            known = ", ".join(sorted(allowed.__annotations__))
            raise InvalidType(
                f"got an unexpected keyword argument {name!r}; the options are {known}"
            )


def value_of(given: Mapping[str, object], name: str) -> Any:
    return given.get(name, _DEFAULTS.get(name))


def comparable(given: OpenOptions) -> Hashable:
    """Equal for options that mean the same, whatever their groups."""
    values = (value_of(given, name) for name in OpenOptions.__annotations__ if name != "group")
    return tuple(
        os.fspath(one)
        if isinstance(one, os.PathLike)
        else tuple(one)
        if isinstance(one, list)
        else one
        for one in values
    )


def connection_fields(given: ConnectionOptions) -> dict[str, Any]:
    """The fields that ckpt_run_options and ckpt_arena_options both have."""
    return {
        "transport": c_string(value_of(given, "transport"), "the transport"),
        "timeout_ms": milliseconds(value_of(given, "timeout")),
        **{name: c_path(value_of(given, name), name) for name in Credentials.__annotations__},
    }


def best_rule(given: OpenOptions) -> tuple[int, str, bool] | None:
    """How many, by which metric, and whether the highest is the best."""
    if (rule := value_of(given, "keep_best")) is None:
        return None
    example = 'as in keep_best=(3, "loss", "min")'
    if not isinstance(rule, tuple | list) or len(rule) != 3:
        raise InvalidType(f"keep_best must be a count, a metric and a direction, {example}")
    if rule[2] not in ("min", "max"):
        raise InvalidArgument(f'the direction in keep_best must be "min" or "max", {example}')
    c_string(rule[1], "the metric in keep_best")
    return count(rule[0], "the count in keep_best"), rule[1], rule[2] == "max"


def run_fields(given: OpenOptions) -> dict[str, Any]:
    """Fields of ckpt_run_options."""
    best, metric, highest = best_rule(given) or (0, "", False)
    return {
        **{
            name: 0 if (value := value_of(given, name)) is None else count(value, name)
            for name in ("keep_last", "keep_every")
        },
        "keep_best": best,
        "best_metric": c_string(metric, "the metric in keep_best"),
        "best_is_highest": highest,
        "full_saves": not value_of(given, "incremental"),
        "deltas": bool(value_of(given, "deltas")),
        "compression": c_string(value_of(given, "compression"), "compression"),
        **connection_fields(given),
    }


def budget(given: OpenOptions, name: str) -> int:
    """A budget as ckpt_save_options takes it, where 0 means the default."""
    value = value_of(given, name)
    return 0 if value is None else count(value, name) or abi.NO_BUDGET
