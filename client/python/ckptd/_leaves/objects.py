"""The other small objects that states hold, each taken apart into named parts, with no pickle.

Reading one runs none of the user's code. A class is stored by its name, and is looked up only in
modules that are imported already.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import random
import sys
import types
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error, quote
from .memory import Info

Parts = dict[str, Any]


class _Kind(NamedTuple):
    split: Callable[[Any], Parts]
    make: Callable[..., Any]  # Takes the parts as keywords.
    # Gives an object the parts of another, for the sake of whoever else refers to it.
    refill: Callable[[Any, Parts], object] | None = None


def _attributes(*names: str) -> Callable[[Any], Parts]:
    return lambda value: {name: getattr(value, name) for name in names}


def _as_text(make: Callable[[str], Any], text: Callable[[Any], str] = str) -> _Kind:
    return _Kind(lambda value: {"text": text(value)}, lambda text: make(text))


def _stateful(
    new: Callable[[Parts], Any],
    split: Callable[[Any], Parts],
    refill: Callable[[Any, Parts], object],
) -> _Kind:
    def make(**parts: Any) -> Any:
        value = new(parts)
        refill(value, parts)
        return value

    return _Kind(split, make, refill)


def _torch() -> Any:
    import torch

    return torch


def _checked(value: Any, base: Any) -> Any:
    if not isinstance(value, base):
        raise ValueError(f"{value!r} is no {base.__name__}")
    return value


def _torch_constant(base: str) -> _Kind:
    return _as_text(
        lambda text: _checked(vars(_torch())[text.removeprefix("torch.")], getattr(_torch(), base))
    )


def _bit_generator(state: Parts) -> Any:
    kind = vars(np.random)[state["bit_generator"]]
    if not issubclass(kind, np.random.BitGenerator):
        raise ValueError(f"{kind!r} is no bit generator")
    return kind(0)


def _split_generator(value: np.random.Generator) -> Parts:
    """From NumPy 2 on, its state includes the seeds from which it spawns others."""
    pickled: Any = value.bit_generator.__getstate__()
    seeds = getattr(pickled[1], "state", None) if isinstance(pickled, tuple) else None
    return {"state": value.bit_generator.state, "seeds": seeds}


def _refill_generator(value: Any, parts: Parts) -> None:
    if parts["seeds"] and isinstance(value.bit_generator.__getstate__(), tuple):
        value.bit_generator.__setstate__((parts["state"], np.random.SeedSequence(**parts["seeds"])))
    else:
        value.bit_generator.state = parts["state"]


def _refill_bytes(value: io.BytesIO, parts: Parts) -> None:
    value.seek(0)
    value.write(parts["data"])
    value.truncate()
    value.seek(parts["position"])


def _refill_deque(value: deque[Any], parts: Parts) -> None:
    value.clear()
    value.extend(parts["items"])


def _fields(value: Any) -> Parts:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _refill_fields(value: Any, parts: Parts) -> None:
    if hasattr(value, "__dict__"):
        vars(value).update(parts)
        return
    for field in dataclasses.fields(value):
        object.__setattr__(value, field.name, parts[field.name])


def _numpy_dtype(dtype: np.dtype[Any]) -> Parts:
    return {"descr": dtype.name if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype)}


_KINDS: dict[str, _Kind] = {
    "bytearray": _Kind(
        lambda value: {"data": bytes(value)}, lambda data: bytearray(_checked(data, bytes))
    ),
    "bytes_io": _stateful(
        lambda _: io.BytesIO(),
        lambda value: {"data": value.getvalue(), "position": value.tell()},
        _refill_bytes,
    ),
    "complex": _Kind(_attributes("real", "imag"), complex),
    "range": _Kind(
        _attributes("start", "stop", "step"), lambda start, stop, step: range(start, stop, step)
    ),
    "slice": _Kind(
        _attributes("start", "stop", "step"), lambda start, stop, step: slice(start, stop, step)
    ),
    "decimal": _as_text(decimal.Decimal),
    "fraction": _Kind(_attributes("numerator", "denominator"), fractions.Fraction),
    "uuid": _as_text(uuid.UUID),
    "path": _as_text(pathlib.Path),
    "pure_path": _as_text(pathlib.PurePosixPath),
    "date": _as_text(datetime.date.fromisoformat),
    "datetime": _as_text(datetime.datetime.fromisoformat),
    "timedelta": _Kind(_attributes("days", "seconds", "microseconds"), datetime.timedelta),
    "deque": _stateful(
        lambda parts: deque(maxlen=parts["maxlen"]),
        lambda value: {"items": list(value), "maxlen": value.maxlen},
        _refill_deque,
    ),
    "namespace": _stateful(lambda _: types.SimpleNamespace(), _fields, _refill_fields),
    "arguments": _stateful(lambda _: argparse.Namespace(), _fields, _refill_fields),
    "pairs": _Kind(
        lambda value: {"keys": list(value), "values": list(value.values())},
        lambda keys, values: dict(zip(keys, values, strict=True)),
    ),
    "random": _stateful(
        lambda _: random.Random(0),
        lambda value: {"state": value.getstate()},
        lambda value, parts: value.setstate(parts["state"]),
    ),
    "numpy_generator": _stateful(
        lambda parts: np.random.Generator(_bit_generator(parts["state"])),
        _split_generator,
        _refill_generator,
    ),
    "numpy_random_state": _stateful(
        lambda parts: np.random.RandomState(_bit_generator(parts["state"])),
        lambda value: {"state": value.get_state(legacy=False)},
        lambda value, parts: value.set_state(parts["state"]),
    ),
    "numpy_dtype": _Kind(_numpy_dtype, lambda descr: np.lib.format.descr_to_dtype(descr)),
    "torch_generator": _stateful(
        lambda parts: _torch().Generator(parts["device"]),
        lambda value: {"state": value.get_state(), "device": value.device.type},
        lambda value, parts: value.set_state(parts["state"].cpu()),
    ),
    "torch_device": _as_text(lambda text: _torch().device(text)),
    "torch_size": _Kind(lambda value: {"sizes": list(value)}, lambda sizes: _torch().Size(sizes)),
    **{
        f"torch_{base}": _torch_constant(base)
        for base in ("dtype", "layout", "memory_format", "qscheme")
    },
}
_BY_TYPE: dict[type, str] = {
    bytearray: "bytearray",
    io.BytesIO: "bytes_io",
    complex: "complex",
    range: "range",
    slice: "slice",
    decimal.Decimal: "decimal",
    fractions.Fraction: "fraction",
    uuid.UUID: "uuid",
    pathlib.PosixPath: "path",
    pathlib.PurePosixPath: "pure_path",
    datetime.date: "date",
    datetime.datetime: "datetime",
    datetime.timedelta: "timedelta",
    deque: "deque",
    types.SimpleNamespace: "namespace",
    argparse.Namespace: "arguments",
    random.Random: "random",
    np.random.Generator: "numpy_generator",
    np.random.RandomState: "numpy_random_state",
}


def class_name(kind: type) -> str:
    """A spawned worker has the script under another name."""
    return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"


def _look_up(name: str) -> Any:
    module, _, inner = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in inner.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def can_be_found(kind: type) -> bool:
    return _look_up(class_name(kind)) is not None


def find_class(name: str, fits: Callable[[Any], bool]) -> Any:
    if (kind := _look_up(name)) is None:
        raise Error(
            f"the checkpoint has a value of the class {quote(name.replace(':', '.'))}; import or "
            "define that class first, or select another part"
        )
    if not fits(kind):
        raise ValueError(f"{name} is of the wrong kind")
    return kind


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def split(value: Any) -> tuple[Info, Parts] | None:
    """None for a value of any other type."""
    kind = type(value)
    name = _BY_TYPE.get(kind)
    if isinstance(value, np.dtype):
        name = "numpy_dtype"
    elif kind.__module__ in ("torch", "torch._C") and f"torch_{kind.__name__.lower()}" in _KINDS:
        name = f"torch_{kind.__name__.lower()}"
    if name:
        return {"type": name}, _KINDS[name].split(value)
    if isinstance(value, enum.Enum):
        name, parts = "enum", {"value": value.value}
    elif _is_named_tuple(kind):
        name, parts = "named_tuple", {"items": list(value)}
    elif dataclasses.is_dataclass(kind) and not isinstance(value, dict):
        name, parts = "dataclass", _fields(value)
    else:
        return None
    return ({"type": name, "class": class_name(kind)}, parts) if can_be_found(kind) else None


def split_pairs(value: dict[Any, Any]) -> tuple[Info, Parts]:
    """For a dict whose keys cannot be parts of a path."""
    return {"type": "pairs"}, _KINDS["pairs"].split(value)


def make(info: Info, parts: Parts) -> Any:
    name = info["type"]
    if name == "enum":
        return find_class(info["class"], lambda kind: issubclass(kind, enum.Enum))(parts["value"])
    if name == "dataclass":
        value = object.__new__(find_class(info["class"], dataclasses.is_dataclass))
        _refill_fields(value, parts)
        return value
    if name == "named_tuple":
        kind, items = _look_up(info["class"]), parts["items"]
        fits = kind and _is_named_tuple(kind) and len(kind._fields) == len(items)
        return tuple.__new__(kind if fits else tuple, items)
    return _KINDS[name].make(**parts)


def refill(old: Any, info: Info, parts: Parts) -> bool:
    """Gives `old` the parts of an object of its own kind, if such objects can be changed."""
    change: Callable[[Any, Parts], object] | None
    if info["type"] == "dataclass":
        change = None if old.__dataclass_params__.frozen else _refill_fields
    else:
        change = _KINDS[info["type"]].refill if info["type"] in _KINDS else None
    if change is None or (isinstance(old, deque) and old.maxlen != parts["maxlen"]):
        return False
    change(old, parts)
    return True
