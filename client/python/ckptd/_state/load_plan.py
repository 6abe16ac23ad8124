"""Planning to read stored values: every check comes first, then one transfer, then the values."""

from __future__ import annotations

import contextlib
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._errors import Corrupt, Error, Mismatch, quote
from .._leaves import arrays, objects
from .._leaves.gpus import stream_of
from .._leaves.memory import Array, Pieces
from .._leaves.values import MALFORMED, decode, dtype_from_json
from .._native import abi
from .._native.library import check
from .._native.report import Report
from .._native.views import View, blob_view
from .stored import ARRAYS, Node, StoredState

Deferred = Callable[[], Any]  # Gives a value, once the transfer is done.
Boxes = Sequence[Sequence[tuple[int, int]]]  # Each has a start and an end in every dimension.

MAKERS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "list": lambda items: [items.get(at) for at in range(max(items, default=-1) + 1)],
    "tuple": lambda items: tuple(MAKERS["list"](items)),
}


def ready(value: object) -> Deferred:
    return lambda: value


def differs(node: Node, stored: str, ours: str) -> Mismatch:
    return Mismatch(f"{quote(node.path)} is {stored} in the checkpoint and {ours} in the state")


@contextlib.contextmanager
def _malformed_as_corrupt(node: Node, *also: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if not isinstance(error, MALFORMED) and type(error) not in also:
            raise  # PyTorch derives the GPU's own failures from RuntimeError.
        raise Corrupt(f"{quote(node.path)} is malformed: {error!r}") from error


def own_shards(target: Any, node: Node) -> list[tuple[Any, Node]]:
    """Pairs this rank's parts of a tensor with the stored shards, which must be cut alike."""
    from .._leaves import composites, tensors

    if list(target.shape) != node.info["shape"]:
        raise differs(node, str(node.info["shape"]), str(list(target.shape)))
    pairs = []
    for part, offset in tensors.pieces_of(target, node.path).parts:
        child = node.children.get(composites.shard_key(offset)) if node.layout == "shards" else node
        if not child or list(part.shape) != list(
            child.shape if child.entry else child.info["shape"]
        ):
            raise Mismatch(
                f"{quote(node.path)} is of a tensor subclass whose shards cannot be cut anew, and "
                "was saved in other shards; resume with the same sharding"
            )
        pairs.append((part, child))
    return pairs


class LoadPlan:
    """What one rank reads from the subtree `root`, into new memory or into given arrays."""

    def __init__(self, stored: StoredState, root: Node) -> None:
        self._pickles: dict[int, Any] = {}  # By node: the value, or why it cannot be had.
        self._stored = stored
        self._root = root
        self.resized = stored.resized
        self._views: list[View] = []
        self._gpus: set[int] = set()
        self._addresses: set[int] = set()  # Of the arrays that are read into.
        self._read: set[int] = set()  # The ids of nodes.
        # The first parts of the paths of arrays that are read.
        self._tops_read: set[str] = set()
        self.left_alone: list[str] = []  # By a documented rule, and so no mismatch.
        self._then: list[Callable[[], object]] = []

    def into(self, array: Array, node: Node) -> None:
        """Reads a stored array, or the box of it that `array` is."""
        assert node.entry is not None
        if (array.info["dtype"], array.global_shape) != (node.info["dtype"], node.shape):
            stored = f"{node.info['dtype']} {list(node.shape)}"
            raise differs(node, stored, f"{array.info['dtype']} {list(array.global_shape)}")
        self.claim(node)
        for box in array.boxes():
            self._views.append(box.view(node.entry.name, node.entry.flags & abi.VIEW_PER_RANK))
            self._addresses.add(box.address)
            if box.gpu is not None:
                self._gpus.add(box.gpu)
            if box.write_back:
                self._then.append(box.write_back)

    def claim(self, node: Node) -> None:
        """Counts a stored array as read."""
        self._read.add(id(node))
        self._tops_read.add(node.path.partition("/")[0])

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

    def open_pickles(self) -> None:
        """From now on they give their values, and not their bytes. One that is not safe to open
        raises when it is planned, and so before anything is written."""
        from .._leaves.pickles import open_pickle

        early = LoadPlan(self._stored, self._root)
        found = [(one, early.load(one, None)) for one in self._root.units() if one.kind == "pickle"]
        if found:
            early.transfer(peek=True)
        for node, data in found:
            try:
                self._pickles[id(node)] = open_pickle(data(), node.path)
            except Error as error:
                self._pickles[id(node)] = error

    def is_plain(self, node: Node) -> bool:
        return node.kind in ("value", "bytes") or id(node) in self._pickles

    def _blob(self, node: Node) -> Deferred:
        assert node.entry is not None
        if id(node) in self._pickles:
            if isinstance(opened := self._pickles[id(node)], Error):
                raise opened
            return ready(opened)
        data = bytearray(node.entry.shape[0])
        self._views.append(blob_view(node.entry.name, data, node.entry.flags))

        def value() -> Any:
            with _malformed_as_corrupt(node, AttributeError, RuntimeError):
                if node.kind != "value":
                    return bytes(data)
                return decode(json.loads(data), self._make_object)

        return value

    def _make_object(self, info: dict[str, Any], parts: objects.Parts) -> Any:
        return objects.make(info, parts)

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
        parts = {key: item() for key, item in items.items()}
        with _malformed_as_corrupt(node, AttributeError, RuntimeError, NotImplementedError):
            if node.kind == "object":
                return self._make_object(node.info, parts)
            if node.kind != "composite":
                made = MAKERS[node.kind](parts)
                return (
                    self._make_object(node.info, {"items": made})
                    if node.info.get("type") == "named_tuple"
                    else made
                )
            from .._leaves import composites

            return composites.compose(node.info, parts)

    def load_shard(self, node: Node, like: Any) -> Deferred:
        """This rank's shard of a composite, as a DTensor if `like` is one."""
        from .._leaves import composites, wrappers

        self.claim(node)
        shards = [self.load(child, like.device) for _, child in own_shards(like, node)]
        if len(shards) > 1:
            raise differs(node, "stored by shard", "strided")
        if not arrays.is_dtensor(like):
            return shards[0]
        nothing = wrappers.local_part(like).detach()
        return lambda: composites.as_shard_of(like, shards[0]() if shards else nothing.clone())

    def load(self, node: Node, device: Any, like: Any = None) -> Deferred:
        """Makes a new value. Where `like` has a tensor, that says where the new one goes."""
        self._read.add(id(node))
        if node.kind == "per_rank":
            own = self.own(node, node.info["on_resize"])
            return self.load(own, device, like) if own else ready(None)
        if node.kind in ARRAYS:
            if arrays.is_tensor(like) and not like.is_meta:
                device = like.device
            if not arrays.is_dtensor(like):
                like = self._allocate(node, device)
            self.into(arrays.describe(like, node.path, written=True), node)
            return ready(like)
        if node.entry is not None:
            return self._blob(node)
        if node.layout == "shards" and arrays.is_dtensor(like):
            return self.load_shard(node, like)
        if node.kind == "composite" and arrays.is_tensor(like) and not like.is_meta:
            device = like.device
        if isinstance(like, list | tuple):
            like = dict(enumerate(like))
        guides = like if isinstance(like, dict) else {}
        items = {}
        for child in node.children.values():
            if child.kind != "per_rank" or self.own(child, child.info["on_resize"]):
                items[child.key] = self.load(child, device, guides.get(child.key))
        return lambda: self._compose(node, items)

    def load_boxes(self, node: Node, device: Any, boxes: Boxes) -> Deferred:
        """Makes a new tensor, of which only these boxes have their values.

        With no box it is a meta tensor, so that nothing can be read from it unnoticed.
        """
        whole = self._allocate(node, device if boxes else "meta")
        places = [whole[tuple(slice(*ends) for ends in box)] for box in boxes]
        # Dense memory is quicker to fill, and a NIC can reach it.
        parts = [one if one.is_contiguous() else one.new_empty(one.shape) for one in places]
        if boxes:
            offsets = [tuple(start for start, _ in box) for box in boxes]
            pieces = Pieces(node.shape, whole, list(zip(parts, offsets, strict=True)))
            self.into(arrays.describe(pieces, node.path, written=True), node)

        def value() -> Any:
            for place, part in zip(places, parts, strict=True):
                if part is not place:
                    place.copy_(part)
            return whole

        return value

    def peek(self, node: Node) -> Any:
        """Loads a small part at once, for the rest of the plan to depend on."""
        early = LoadPlan(self._stored, node)
        early._pickles = self._pickles
        value = early.load(node, None)
        early.transfer(peek=True)
        self._read |= early._read
        return value()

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
