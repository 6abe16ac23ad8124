"""The values that torch.distributed.checkpoint has pickled."""

import io
from typing import Any

import torch

from .._errors import Error, quote


def open_pickle(data: bytes, path: str, other_remedy: str = "") -> Any:
    """It runs no code that `torch.load(weights_only=True)` would not."""
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    except Exception as error:
        raise Error(
            f"{quote(path)} is a pickle that torch.load(weights_only=True) does not take; allow "
            f"its classes with torch.serialization.add_safe_globals{other_remedy}"
        ) from error
