"""The fuzz target for state trees and plain values. As a program, it runs under Atheris.

An input is two shared trees, a rank's own tree and a plain value, with a NUL after each.
"""

import contextlib
import json
import random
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
    from ckptd._leaves import composites, tensors  # noqa: F401
    from ckptd._leaves.values import UnknownDtype
    from ckptd._native import abi
    from ckptd._native.checkpoint import Entry
    from ckptd._state.restore_plan import RestorePlan
    from ckptd._state.stored import StoredState

TENSORS = {
    "a": ("F32", (2, 2)),
    "b/0": ("U8", (2, 8)),
    "c/indices": ("I64", (1, 0)),
    "c/values": ("F32", (0,)),
    "s": ("I64", ()),
}


DENSE = {"dtype": "float32", "device": "cpu"}
WHOLE = {"dtype": "int64", "device": "cpu"}
SHARED = [
    ["a", ["torch", DENSE]],
    ["b", ["list", {}, [[0, ["numpy", {"dtype": "int64", "numpy": ">i8"}]]]]],
    ["s", ["per_rank", {"on_resize": "keep"}]],
    ["v", ["value", {}]],
]
SPARSE = [
    "composite",
    {"layout": "sparse_coo", "dtype": "float32", "shape": [2]},
    [["indices", ["torch", WHOLE]], ["values", ["torch", DENSE]]],
]
PLAIN = [
    {"tuple": [{"int": "0x10"}, {"float": "inf"}, {"bytes": "AA=="}]},
    {"ordered_dict": [[1, {"set": ["a"]}], [{"frozenset": []}, {"counter": [["a", 1]]}]]},
    {"numpy": ["<f2", "AAA="]},
    {"numpy": [[{"tuple": ["x", "<u1", {"tuple": [2]}]}], "AAA="]},
]
SOUND_PARTS = [
    {"version": 1, "tree": ["dict", {}, SHARED]},
    {"version": 1, "tree": ["dict", {}, [["c", SPARSE]]]},
    {"version": 1, "tree": {"s": ["torch", WHOLE]}},
    PLAIN,
]
SOUND = b"\0".join(json.dumps(part).encode() for part in SOUND_PARTS)
ODD = [None, True, -1, 2, 2**70, 1e300, "", "/", "O", "V0", "S999999999999", [], {}, [2**62, 2**62]]
ODD += ["bytes", "pickle", "tuple", "counter", "error", "qint8", "complex128", "scale", "nn"]


class Checkpoint:
    world_size = 1

    def __init__(self, blobs):
        self._blobs = blobs

    def entries(self, _rank):
        blobs = {
            name: Entry(name, "U8", (len(data),), abi.VIEW_BLOB)
            for name, data in self._blobs.items()
        }
        return {name: Entry(name, *rest, 0) for name, rest in TENSORS.items()} | blobs

    def read(self, views, _stream=0, peek=False):
        for view in views:
            if isinstance(view.owner, bytearray):
                view.owner[:] = self._blobs[view.name]


def load(data):
    names = (".ckpt/trees/1", ".ckpt/trees/2", ".ckpt/tree", "v")
    blobs = {name: part for name, part in zip(names, data.split(b"\0", 3), strict=False) if part}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stored = StoredState(Checkpoint(blobs), 0, 1)
        plan = RestorePlan(stored, stored.root)
        value = plan.load(stored.root, "cpu")
        plan.transfer()
        return value()


def check(data):
    """Whatever is stored, loading it gives a state or one of the package's errors."""
    with contextlib.suppress(ckptd.Error, UnknownDtype):
        load(data)


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places(tree[key])


def mutate(data, max_size, seed):
    """Changed bytes are rarely JSON, so this mostly replaces, adds or drops whole members."""
    pick = random.Random(seed)
    parts = data.split(b"\0", 3)
    at = pick.randrange(len(parts))
    try:
        tree = json.loads(parts[at])
        parent, key = pick.choice(list(places(tree)))
    except (ValueError, IndexError, RecursionError):
        return SOUND if pick.random() < 0.5 else atheris.Mutate(data, max_size)
    donor, name = pick.choice(list(places(SOUND_PARTS)))
    new = pick.choice((donor[name], pick.choice(ODD), [parent[key]]))
    way = pick.random()
    if way < 0.1:
        return atheris.Mutate(data, max_size)
    if way < 0.2:
        del parent[key]
    elif way < 0.4 and isinstance(parent, list):
        parent.insert(key, new)
    else:
        parent[key] = new
    parts[at] = json.dumps(tree).encode()
    return b"\0".join(parts)[:max_size]


if __name__ == "__main__":
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()
