"""The fuzz target for state trees and plain values. As a program, it runs under Atheris.

An input is two shared trees, a rank's own tree and a plain value, with a NUL after each.
"""

import contextlib
import sys
import warnings

if __name__ == "__main__":
    import atheris
    import torch  # noqa: F401 - Before the rest, so that it is not instrumented.

    instrumented = atheris.instrument_imports(include=["ckptd"])
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    import ckptd
    from ckptd import _abi, _tensors  # noqa: F401
    from ckptd._native import Entry
    from ckptd._restore import Plan
    from ckptd._stored import Stored
    from ckptd._values import UnknownDtype

TENSORS = {
    "a": ("F32", (2, 2)),
    "b/0": ("U8", (2, 8)),
    "c/indices": ("I64", (1, 0)),
    "c/values": ("F32", (0,)),
    "s": ("I64", ()),
}


class Checkpoint:
    world_size = 1

    def __init__(self, blobs):
        self._blobs = blobs

    def entries(self, _rank):
        blobs = {
            name: Entry(name, "U8", (len(data),), _abi.BLOB) for name, data in self._blobs.items()
        }
        return {name: Entry(name, *rest, 0) for name, rest in TENSORS.items()} | blobs

    def read(self, views, _stream=0):
        for view in views:
            if isinstance(view.owner, bytearray):
                view.owner[:] = self._blobs[view.name]


def check(data):
    """Whatever is stored, loading it gives a state or one of the package's errors."""
    names = (".ckpt/trees/1", ".ckpt/trees/2", ".ckpt/tree", "v")
    blobs = {name: part for name, part in zip(names, data.split(b"\0", 3), strict=False) if part}
    with contextlib.suppress(ckptd.Error, UnknownDtype), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stored = Stored(Checkpoint(blobs), 0, 1)
        plan = Plan(stored, stored.root)
        value = plan.load(stored.root, "cpu")
        plan.transfer()
        value()


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
