"""Plain values as JSON. Equal values give equal bytes, so that ranks can be compared.

None, bools, strings, lists, finite floats and ints of up to 53 bits stand as themselves. Anything
else is an object with one member, whose name is the type.
"""

import base64
import dataclasses
import enum
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import Error, quote, unsupported
from . import objects

MAX_DEPTH = 100
# What reading JSON that has the wrong shape may raise.
MALFORMED = (ValueError, LookupError, TypeError, RecursionError, ArithmeticError, SyntaxError)
SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_BUILT_IN = SCALARS | {list, tuple, dict}


class UnknownDtype(Error, TypeError):
    """The data may be sound, and this process cannot hold it."""


def check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise unsupported(path[:200], f"contains itself, or is nested over {MAX_DEPTH} deep")


def mapping_kind(value: object) -> str:
    if isinstance(value, Counter):
        return "counter"
    return "ordered_dict" if isinstance(value, OrderedDict) else "dict"


def dump(tree: object) -> bytes:
    return json.dumps(tree, separators=(",", ":"), allow_nan=False).encode()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    # An extension type, such as those of ml_dtypes, has only its name.
    return dtype.name if dtype.isbuiltin == 2 else encode(np.lib.format.dtype_to_descr(dtype), "")


def dtype_from_json(tree: Any) -> np.dtype[Any]:
    try:
        return np.lib.format.descr_to_dtype(decode(tree))
    except TypeError:
        raise UnknownDtype(
            f"NumPy has no dtype {quote(str(tree))}; import ml_dtypes first"
        ) from None


def encode(value: Any, path: str, depth: int = 0) -> Any:
    check_depth(path, depth)

    def each(items: Any) -> list[Any]:
        if depth < MAX_DEPTH and {str}.issuperset(map(type, items)):
            return list(items)
        return [encode(item, f"{path}/{at}", depth + 1) for at, item in enumerate(items)]

    if isinstance(value, np.generic) and not value.dtype.hasobject:
        array = np.asarray(value)
        return {"numpy": [dtype_to_json(array.dtype), _base64(array.tobytes())]}
    if type(value) not in _BUILT_IN and (found := objects.split(value)):
        return {"object": [found[0], encode(found[1], path, depth + 1)["dict"]]}
    if isinstance(value, enum.Enum):
        pass  # It may be an int or a str too, and would come back as only that.
    elif value is None or isinstance(value, bool | str):
        return value
    elif isinstance(value, int):
        return value if abs(value) < 2**53 else {"int": hex(value)}
    elif isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(float(value))}
    elif isinstance(value, bytes):
        return {"bytes": _base64(value)}
    elif isinstance(value, list):
        return each(value)
    elif isinstance(value, tuple):
        return {"tuple": each(value)}
    elif isinstance(value, set | frozenset):
        return {"set" if isinstance(value, set) else "frozenset": sorted(each(value), key=dump)}
    elif isinstance(value, dict):
        pairs = [
            [encode(key, path, depth + 1), encode(item, f"{path}/{key}", depth + 1)]
            for key, item in value.items()
        ]
        return {mapping_kind(value): pairs}
    if isinstance(value, enum.Enum) or dataclasses.is_dataclass(type(value)):
        remedy = "define its class at the top of a module"
    elif any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
        remedy = "store your position in the data in its place"
    elif hasattr(value, "state_dict"):
        remedy = "store its state_dict() in its place"
    else:
        remedy = "store plain values or tensors in its place"
    raise unsupported(path, f"is a {type(value).__module__}.{type(value).__qualname__}", remedy)


def _scalar(body: list[Any]) -> Any:
    return np.frombuffer(base64.b64decode(body[1]), dtype_from_json(body[0]))[0]


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": float,
    "bytes": base64.b64decode,
    "numpy": _scalar,
}
_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
}


def decode(tree: Any, make: Callable[[Any, Any], Any] = objects.make) -> Any:
    """`make` gets an object's info and its parts."""
    if isinstance(tree, list):
        return [decode(item, make) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, body),) = tree.items()
    if kind == "object":
        return make(body[0], dict(decode(body[1], make)))
    return _LEAVES[kind](body) if kind in _LEAVES else _CONTAINERS[kind](decode(body, make))
