"""Following a run: waiting for each new checkpoint, and holding it while the caller reads it."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Generator

from .._errors import Error
from .._log import log
from .._native import abi
from .._native.checkpoint import Checkpoint
from .client import RunClient

# The other ranks wait in a collective meanwhile, which has a timeout of its own.
_LONGEST_WAIT_SECONDS = 5


def _next(client: RunClient, cursor: abi.Cursor, seconds: float) -> Checkpoint | None:
    try:
        return Checkpoint(client.settled_handle(), (cursor, math.ceil(1000 * seconds)))
    except Error as error:
        if error.code != "pending":
            raise
        return None


def follow(client: RunClient, after: int | None, timeout: float) -> Generator[int, None, None]:
    """Collective. Rank 0 waits, and tells the others."""
    group, cursor = client.group, abi.Cursor(step=-1 if after is None else after)
    with group.together():
        stored = client.checkpoints() if group.rank == 0 else []
    if after is None and stored:
        cursor.step = stored[0].step - 1  # What was removed before it began is not missed.
    if seen := [one.created.timestamp() for one in stored if one.step <= cursor.step]:
        cursor.created_unix_ms = round(1000 * max(seen))
    return _steps(client, cursor, timeout)


def _steps(client: RunClient, cursor: abi.Cursor, timeout: float) -> Generator[int, None, None]:
    group = client.group
    deadline = time.monotonic() + timeout
    while True:
        found, last, news = None, cursor.step, "waiting"
        with group.together():
            if group.rank == 0:
                left = max(deadline - time.monotonic(), 0)
                found = _next(client, cursor, min(left, _LONGEST_WAIT_SECONDS))
                news = (
                    str(found.step)
                    if found
                    else "waiting"
                    if left > _LONGEST_WAIT_SECONDS
                    else "over"
                )
        news = group.broadcast(news.encode()).decode()
        if news == "over":
            return
        if news == "waiting":
            continue
        if found and cursor.missed_step >= 0:
            before = f" and after step {last}" if 0 <= last < cursor.missed_step else ""
            log(
                logging.WARNING,
                f"{client.url}: follow has missed step {cursor.missed_step}, and any others before "
                f"it{before}, which were removed or damaged first; have the writer keep more",
            )
        with contextlib.closing(found) if found else contextlib.nullcontext():
            yield int(news)
            group.any_of([True])  # The other ranks may still be reading it.
        deadline = time.monotonic() + timeout
