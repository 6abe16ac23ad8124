"""The one line that every resume logs."""

import hashlib
import logging

from .._errors import list_some
from .._log import log
from .._run.client import RunClient
from .state import Restored


def log_resume(
    client: RunClient, what: str, restored: Restored | None = None, warn: bool = False
) -> None:
    """Collective. A rank leaves the line to rank 0, unless its own says something else."""
    level = logging.WARNING if warn else logging.INFO
    if restored:
        missing, unread = restored.report.missing, restored.report.unread
        for title, names in (("left alone", restored.left_alone + missing), ("not read", unread)):
            if names:
                what += f"; {title}: {list_some(names)}"
        if restored.left_on_meta:
            what += "; still on the meta device, since no state dict has them: "
            what += list_some(restored.left_on_meta)
        if missing or unread or restored.left_on_meta:
            level = logging.WARNING
    group = client.group
    own = hashlib.sha256(what.encode()).digest()
    first = group.share(b"" if group.rank else own, len(own))
    if group.rank == 0 or own != first:
        rank = f", rank {group.rank}" if group.rank else ""
        log(level, f"{client.url}{rank}: {what}")
