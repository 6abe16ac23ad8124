"""Checking and wrapping the methods of a trainer that an adapter depends on."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._errors import Error

# By class and method: the names of the parameters after self that the adapter relies on.
Hooks = Mapping[type, Mapping[str, tuple[str, ...]]]


def names_used_by(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def require_hooks(package: str, tested: str, hooks: Hooks) -> None:
    """Each must be there with those parameters. A private one must still be called, too."""
    used = {
        name
        for owner in hooks
        for kind in owner.__mro__
        for member in vars(kind).values()
        if inspect.isfunction(member)
        for name in names_used_by(member)
    }
    for owner, methods in hooks.items():
        for name, parameters in methods.items():
            if not callable(method := getattr(owner, name, None)):
                fault = "is gone"
            elif tuple(inspect.signature(method).parameters)[1:][: len(parameters)] != parameters:
                fault = "takes other arguments"
            elif name.startswith("_") and name not in used:
                fault = "is no longer called"
            else:
                continue
            raise Error(
                f"ckptd cannot attach to {package}, since {owner.__name__}.{name} {fault}; install "
                f"version {tested}, which it was tested with, or upgrade ckptd"
            )


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """During the block, calls of the object's method go to `wrapper(method, *arguments)`."""
    own = vars(owner).get(name)
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
