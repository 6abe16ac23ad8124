"""Checkpoints for GPU jobs: the Python client of ckptd.

    with ckptd.open("./checkpoints", keep_last=3) as run:
        run.save(state, step=100)
        run.restore(state)

`ckptd.torch` has a Checkpointer for training loops. `ckptd.hf`, `ckptd.lightning`,
`ckptd.torchtitan` and `ckptd.dcp` plug into transformers, Lightning, TorchTitan and
torch.distributed.checkpoint. Those and `ckptd.Arena` need PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

from ._errors import Corrupt, Denied, Error, InvalidArgument, Mismatch, NotFound, Unavailable
from ._native.library import version as __version__
from ._native.listing import CheckpointInfo
from ._native.report import Report
from ._run.run import Run, open, runs
from ._run.save import Save
from ._run.update import Update
from ._state.markers import PerRank

__all__ = [
    "CheckpointInfo",
    "Corrupt",
    "Denied",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "NotFound",
    "PerRank",
    "Report",
    "Run",
    "Save",
    "Unavailable",
    "Update",
    "__version__",
    "open",
    "runs",
]

# Tracebacks, reprs and pickles then name them as users import them.
for _class in (Error, *Error.__subclasses__(), CheckpointInfo, PerRank, Report, Run, Save, Update):
    _class.__module__ = __name__

if TYPE_CHECKING:
    from . import dcp as dcp
    from . import hf as hf
    from . import lightning as lightning
    from . import torch as torch
    from . import torchtitan as torchtitan
    from ._arena import Arena as Arena
else:

    def __getattr__(name: str) -> object:
        if name == "Arena":
            return importlib.import_module("._arena", __name__).Arena
        if name in ("dcp", "hf", "lightning", "torch", "torchtitan"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
