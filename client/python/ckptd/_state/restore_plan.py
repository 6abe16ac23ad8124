"""Planning a restore: every check comes first, then one transfer, then the plain values."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import Corrupt, Error, Mismatch, list_some, quote
from .._group import Group
from .._leaves import arrays
from .._leaves.gpus import stream_of
from .._leaves.memory import Array
from .._leaves.values import MALFORMED, UnknownDtype, decode, dtype_from_json, encode
from .._native import abi
from .._native.library import check
from .._native.report import Report
from .._native.views import View, blob_view
from .flatten import children, holds_arrays, is_walked
from .markers import PerRank
from .paths import join
from .stored import ARRAYS, MAPPINGS, SEQUENCES, Node, StoredState

Deferred = Callable[[], Any]  # Gives a value, once the transfer is done.

_MAKERS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "list": lambda items: [items.get(at) for at in range(max(items, default=-1) + 1)],
    "tuple": lambda items: tuple(_MAKERS["list"](items)),
}
_WORDS = {
    "torch": "a tensor",
    "numpy": "an array",
    "composite": "a sparse or quantized tensor",
    "value": "a plain value",
    "bytes": "bytes",
    "pickle": "a pickle, which only ckptd.dcp.Reader opens,",
    "per_rank": "per-rank",
}


def ready(value: object) -> Deferred:
    return lambda: value


def _differs(node: Node, stored: str, ours: str) -> Mismatch:
    return Mismatch(f"{quote(node.path)} is {stored} in the checkpoint and {ours} in the state")


def _other_kind(node: Node, target: object) -> Mismatch:
    ours = "per-rank" if isinstance(target, PerRank) else f"a {type(target).__name__}"
    return _differs(node, _WORDS.get(node.kind, f"a {node.kind}"), ours)


@contextlib.contextmanager
def _malformed_as_corrupt(node: Node, *also: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (Error, UnknownDtype, MemoryError):
        raise
    except Exception as error:
        if not isinstance(error, MALFORMED) and type(error) not in also:
            raise  # PyTorch derives the GPU's own failures from RuntimeError.
        raise Corrupt(f"{quote(node.path)} is malformed: {error!r}") from error


class RestorePlan:
    """One rank's part of a restore from the subtree `root`."""

    def __init__(self, stored: StoredState, root: Node, pickles_as_bytes: bool = True) -> None:
        self._pickles_as_bytes = pickles_as_bytes
        self._stored = stored
        self._root = root
        self.resized = stored.resized
        self._views: list[View] = []
        self._gpus: set[int] = set()
        self._read: set[int] = set()  # The ids of nodes.
        self._changed: set[int] = set()  # The ids of plain containers that get new contents.
        self._missing: list[str] = []
        self._unused: list[str] = []  # Parts of what is read, for which the state has no place.
        # The first parts of the paths of arrays that are read, and that are missing.
        self._tops_read: set[str] = set()
        self._tops_missed: set[str] = set()
        self.left_alone: list[str] = []  # By a documented rule, and so no mismatch.
        self._then: list[Callable[[], object]] = []

    def into(self, array: Array, node: Node) -> None:
        """Reads a stored array, or the box of it that `array` is."""
        assert node.entry is not None
        if (array.info["dtype"], array.global_shape) != (node.info["dtype"], node.shape):
            stored = f"{node.info['dtype']} {list(node.shape)}"
            raise _differs(node, stored, f"{array.info['dtype']} {list(array.global_shape)}")
        self.claim(node)
        self._views.append(array.view(node.entry.name, node.entry.flags & abi.VIEW_PER_RANK))
        if array.gpu is not None:
            self._gpus.add(array.gpu)
        if array.write_back:
            self._then.append(array.write_back)

    def claim(self, node: Node) -> None:
        """Counts a stored array as read."""
        self._read.add(id(node))
        self._tops_read.add(node.path.partition("/")[0])

    def unused(self, path: str) -> None:
        self._unused.append(path)

    def missing(self, target: Any, path: str) -> None:
        inner = children(target, path) if is_walked(target, path) else []
        for part, _, item in inner:
            self.missing(item, join(path, part))
        if not inner:
            self._missing.append(path)
            if arrays.is_array(target):
                self._tops_missed.add(path.partition("/")[0])

    def own(self, node: Node, on_resize: str) -> Node | None:
        """This rank's value of a per-rank part, if it has one."""
        self._read.add(id(node))
        if self.resized and on_resize == "error":
            raise Mismatch(
                f"{quote(node.path)} is per-rank, and was saved by "
                f"{self._stored.checkpoint.world_size} ranks, not {self._stored.world_size}; "
                'mark it with on_resize="keep", or select another part'
            )
        if self.resized and node.path not in self.left_alone:
            self.left_alone.append(node.path)
        return node.own

    def _blob(self, node: Node) -> Deferred:
        assert node.entry is not None
        if node.kind == "pickle" and not self._pickles_as_bytes:
            raise _differs(node, _WORDS["pickle"], "a value")
        data = bytearray(node.entry.shape[0])
        self._views.append(blob_view(node.entry.name, data, node.entry.flags))

        def value() -> Any:
            with _malformed_as_corrupt(node):
                return decode(json.loads(data)) if node.kind == "value" else bytes(data)

        return value

    def _allocate(self, node: Node, device: Any) -> Any:
        if node.kind != "numpy":
            if node.info["dtype"].startswith(("qint", "quint")):  # Those are stored as composites.
                raise Corrupt(f"{quote(node.path)} is malformed: it is quantized, with no scale")
            return arrays.allocate(node.kind, node.info, node.shape, device, node.path)
        assert node.entry is not None
        with _malformed_as_corrupt(node):
            dtype = dtype_from_json(node.info["numpy"])
            if dtype.hasobject or dtype.itemsize > max((16, *node.entry.shape[-1:])):
                raise ValueError(f"its dtype is {dtype}")
            return arrays.allocate(node.kind, node.info, node.shape, device, node.path)

    def _compose(self, node: Node, items: dict[Any, Deferred]) -> Any:
        from .._leaves import composites

        parts = {key: item() for key, item in items.items()}
        with _malformed_as_corrupt(node, AttributeError, RuntimeError, NotImplementedError):
            return composites.compose(node.info, parts)

    def load(self, node: Node, device: Any, like: Any = None) -> Deferred:
        """Makes a new value. Where `like` has a tensor, that says where the new one goes."""
        self._read.add(id(node))
        if node.kind == "per_rank":
            own = self.own(node, node.info["on_resize"])
            return self.load(own, device, like) if own else ready(None)
        if node.kind in ARRAYS:
            if arrays.is_tensor(like):
                device = like.device
            if not arrays.is_dtensor(like):
                like = self._allocate(node, device)
            self.into(arrays.describe(like, node.path, written=True), node)
            return ready(like)
        if node.entry is not None:
            return self._blob(node)
        if isinstance(like, list | tuple):
            like = dict(enumerate(like))
        guides = like if isinstance(like, dict) else {}
        items = {}
        for child in node.children.values():
            if child.kind != "per_rank" or self.own(child, child.info["on_resize"]):
                items[child.key] = self.load(child, device, guides.get(child.key))
        if node.kind == "composite":
            return lambda: self._compose(node, items)
        return lambda: _MAKERS[node.kind]({key: item() for key, item in items.items()})

    def peek(self, node: Node) -> Any:
        """Loads a small part at once, for the rest of the plan to depend on."""
        early = RestorePlan(self._stored, node, self._pickles_as_bytes)
        value = early.load(node, None)
        early.transfer(peek=True)
        self._read |= early._read
        return value()

    def fill(self, target: Any, node: Node | None, path: str) -> Deferred | None:
        """Restores in place. Returns what must take the target's place, if that cannot be done."""
        if node is None:
            self.missing(target, path)
        elif isinstance(target, PerRank):
            self._fill_per_rank(target, node)
        elif node.kind in ARRAYS or node.kind == "composite":
            return self._fill_array(target, node)
        elif node.kind in ("value", "bytes") and not holds_arrays(target, path):
            return self._fill_plain(target, node)
        elif isinstance(target, dict) and node.kind in MAPPINGS:
            self._set_later(target, self._fill_children(target, node))
        elif isinstance(target, list | tuple) and node.kind in SEQUENCES:
            changes = self._fill_children(target, node)
            if isinstance(target, tuple):
                make = getattr(target, "_make", tuple)
                items = [changes.get(at, ready(item)) for at, item in enumerate(target)]
                return (lambda: make(item() for item in items)) if changes else None
            self._set_later(target, changes)
        else:
            raise _other_kind(node, target)
        return None

    def _fill_children(self, target: Any, node: Node) -> dict[Any, Any]:
        changes = {
            key: self.fill(item, node.children.get(part), join(node.path, part))
            for part, key, item in children(target, node.path)
        }
        return {key: change for key, change in changes.items() if change}

    def _set_later(self, target: Any, changes: dict[Any, Deferred]) -> None:
        def change() -> None:
            for key, value in changes.items():
                target[key] = value()

        self._then.append(change)

    def _fill_per_rank(self, target: PerRank[Any], node: Node) -> None:
        inner: Node | None = node
        if node.kind == "per_rank":
            inner = self.own(node, target.on_resize)
        elif not all(leaf.entry and leaf.entry.flags & abi.VIEW_PER_RANK for leaf in node.units()):
            raise _other_kind(node, target)
        if inner or not self.resized:
            change = self.fill(target.value, inner, node.path)
            self._set_later(vars(target), {"value": change} if change else {})

    def _fill_array(self, target: Any, node: Node) -> Deferred | None:
        composite = arrays.is_composite(target)
        if not arrays.is_array(target) or composite != (node.kind == "composite"):
            raise _other_kind(node, target)
        if not composite:
            self.into(arrays.describe(target, node.path, written=True), node)
            return None
        from .._leaves import composites

        info = composites.composite_info(target)
        if info != node.info:
            raise _differs(
                node, *("{layout} {dtype} {shape}".format(**i) for i in (node.info, info))
            )
        return self.load(node, target.device)

    def _fill_plain(self, target: Any, node: Node) -> Deferred:
        encode(target, node.path)  # An object that could not be saved is not replaced either.
        value = self.load(node, None)
        first = id(target) not in self._changed
        self._changed.add(id(target))

        def refill() -> Any:
            new = value()
            if isinstance(new, tuple) and len(getattr(target, "_fields", ())) == len(new) > 0:
                return target._make(new)
            if not (first and isinstance(target, type(new)) and isinstance(new, list | set | dict)):
                return new
            target.clear()
            (target.extend if isinstance(new, list) else target.update)(new)
            return target

        return refill

    def _unread(self, group: Group) -> list[str]:
        """What no rank reads, and what this one leaves of its own parts."""
        shared = list(self._stored.root.units())  # Ranks may have selected different parts.
        read = group.any_of([id(unit) in self._read for unit in shared])
        by_any = self._read.union(id(unit) for unit in itertools.compress(shared, read))
        units = list(self._root.units())
        unread = [unit for unit in units if id(unit) not in by_any]
        for unit in units:
            if unit.own and id(unit) in self._read:
                unread += [inner for inner in unit.own.units() if id(inner) not in self._read]
        return [unit.path for unit in unread] + self._unused

    def require_some_of_each_part(self, group: Group) -> None:
        """Collective. A part that both sides have, such as "model", must get some tensor."""
        tops = self._stored.root.children.values()
        parts = [top.path for top in tops if any(unit.kind in ARRAYS for unit in top.units())]
        read = group.any_of([part in self._tops_read for part in parts])
        missed = group.any_of([part in self._tops_missed for part in parts])
        for part, is_read, is_missed in zip(parts, read, missed, strict=True):
            if is_missed and not is_read:
                lacking = [path for path in self._missing if path.partition("/")[0] == part]
                raise Mismatch(
                    f"no tensor would be restored in {quote(part)}; the checkpoint lacks "
                    f"{list_some(lacking) or 'those of another rank'}"
                )

    def carry_out(self, group: Group, strict: bool) -> Report:
        """Collective. If any rank's state does not match, none writes anything."""
        unread = self._unread(group)
        reads, reads_arrays, misses, misses_arrays = group.any_of(
            [bool(self._views), bool(self._tops_read), bool(self._missing), bool(self._tops_missed)]
        )
        with group.together():
            faults = [
                f"the {who} lacks {list_some(names)}"
                for who, names in (("checkpoint", self._missing), ("state", unread))
                if names
            ]
            if strict and faults:
                raise Mismatch("; ".join(faults))
            if (misses and not reads) or (misses_arrays and not reads_arrays):
                nothing = "no tensor" if reads else "nothing"
                raise Mismatch("; ".join([f"{nothing} would be restored", *faults]))
        with group.together():
            report = self.transfer()
        return dataclasses.replace(report, missing=self._missing, unread=unread)

    def for_another_thread(self, progress: Any) -> Callable[[], None]:
        """The transfer, after the work that this thread has queued on the GPUs."""
        stream = stream_of(self._gpus)

        def transfer() -> None:
            check(self._stored.checkpoint.fill(self._views, stream, progress))
            for step in self._then:
                step()

        return transfer

    def transfer(self, peek: bool = False) -> Report:
        report = self._stored.checkpoint.read(self._views, stream_of(self._gpus), peek)
        for step in self._then:
            step()
        return report
