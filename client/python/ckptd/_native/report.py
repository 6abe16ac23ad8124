"""What a save or a restore did."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import abi
from .library import check, lib
from .views import name_text


@dataclass(frozen=True)
class Report:
    """What one rank's save or restore did. ckpt.h describes each field."""

    step: int
    id: str
    bytes: int
    bytes_sent: int
    bytes_staged: int
    bytes_copied_on_gpu: int
    bytes_copied_to_host: int
    seconds: float
    seconds_to_capture: float
    transport: str
    registration: str
    fallback: str
    missing: list[str]
    unread: list[str]
    differing: list[str]
    bytes_discarded: int
    bytes_outside: int
    nics: str
    bytes_on_link: int


def take_report(call: Callable[[Any], int | None]) -> Report:
    """`call` gets the place for a ckpt_report, and returns a ckpt_error."""
    out = ctypes.POINTER(abi.Report)()
    check(call(ctypes.byref(out)))
    c = out.contents
    try:
        return Report(
            step=c.step,
            id=bytes(c.id).hex(),
            bytes=c.bytes,
            bytes_sent=c.bytes_sent,
            bytes_staged=c.bytes_staged,
            bytes_copied_on_gpu=c.bytes_copied_on_gpu,
            bytes_copied_to_host=c.bytes_copied_to_host,
            seconds=c.seconds,
            seconds_to_capture=c.seconds_to_capture,
            transport=c.transport.decode(),
            registration=c.registration.decode(),
            fallback=c.fallback.decode(errors="replace"),
            missing=[name_text(name) for name in c.missing[: c.missing_count]],
            unread=[name_text(name) for name in c.unread[: c.unread_count]],
            differing=[name_text(name) for name in c.differing[: c.differing_count]],
            bytes_discarded=c.bytes_discarded,
            bytes_outside=c.bytes_outside,
            nics=c.nics.decode(errors="replace"),
            bytes_on_link=c.bytes_on_link,
        )
    finally:
        lib.ckpt_report_free(out)
