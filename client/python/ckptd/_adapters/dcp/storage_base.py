"""What the writer and the reader share."""

from __future__ import annotations

import os
from typing import Any

from torch.futures import Future

from ..._errors import InvalidArgument


class StorageBase:
    """DCP names a checkpoint by a checkpoint_id, and ckptd by a URL and a step."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidArgument("leave checkpoint_id out: the URL and the step take its place")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return str(checkpoint_id).startswith("ckpt://")


def completed(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
