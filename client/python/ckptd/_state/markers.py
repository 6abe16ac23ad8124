"""Wrappers that say how a part of a state is to be saved."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from .._errors import InvalidArgument

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """Marks a part of a state that differs between ranks. A restore updates `value`.

    Restoring it on another number of ranks is a Mismatch, or with on_resize="keep" leaves it alone.
    """

    value: T
    on_resize: Literal["error", "keep"] = "error"

    def __post_init__(self) -> None:
        if self.on_resize not in ("error", "keep"):
            raise InvalidArgument(f'on_resize is {self.on_resize!r}; use "error" or "keep"')


@dataclass
class Flagged:
    """Gives the arrays in `value` these view flags."""

    value: Any
    flags: int


@dataclass
class Noted:
    """Stores `value` with a word among its node's info, for whoever restores it."""

    value: Any
    note: str


@dataclass
class ByShard:
    """Stores a sharded tensor as a composite, since other ranks' shards of it may be composites."""

    value: Any
