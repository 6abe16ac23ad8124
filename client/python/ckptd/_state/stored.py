"""The shape of a stored state: its ranks' trees merged, or for other programs' checkpoints, guessed
from the names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._errors import Corrupt, Error, InvalidType, Mismatch, list_some, quote
from .._leaves.memory import logical_dtype, logical_shape
from .._leaves.values import MALFORMED, MAX_DEPTH
from .._native import abi
from .._native.checkpoint import Checkpoint, Entry
from .._native.views import Shape, blob_view
from .flatten import TREE_VERSION, Tree
from .paths import PUSHED_LAYOUT, RANK_TREE, RESERVED, SHARED_TREES, Key, join, segment

MAPPINGS = ("dict", "ordered_dict", "counter")
SEQUENCES = ("list", "tuple")
ARRAYS = ("torch", "numpy")
BLOBS = ("value", "bytes", "pickle")


@dataclass
class Node:
    """A container, a leaf with its entry, or a per-rank part with this rank's value as `own`."""

    kind: str
    path: str
    key: Key = ""
    info: dict[str, Any] = field(default_factory=dict)
    children: dict[str, Node] = field(default_factory=dict)  # By path segment.
    entry: Entry | None = None
    own: Node | None = None

    @property
    def shape(self) -> Shape:
        assert self.entry is not None
        return logical_shape(self.entry, self.info["dtype"])

    @property
    def layout(self) -> str | None:
        """Of a composite."""
        return self.info.get("layout") if self.kind == "composite" else None

    def units(self) -> Iterator[Node]:
        """What a state either reads or does not: leaves, composites, objects and per-rank parts."""
        if self.kind in MAPPINGS + SEQUENCES:
            for child in self.children.values():
                yield from child.units()
        else:
            yield self

    def leaves(self) -> Iterator[Node]:
        if self.entry:
            yield self
        for child in self.children.values():
            yield from child.leaves()

    def select(self, path: str | None) -> Node:
        if not isinstance(path, str | None):
            raise InvalidType(f"select must be a str, not {type(path).__name__}")
        node = self
        for part in filter(None, (path or "").split("/")):
            node = node.own or node
            if part not in node.children:
                has = list_some([child.path for child in node.children.values()])
                raise Mismatch(
                    f"the checkpoint has no {quote(path or '')}; it has {has or 'nothing'}"
                )
            node = node.children[part]
        return node


class StoredState:
    """A checkpoint as one rank of `world_size` sees it."""

    def __init__(self, checkpoint: Checkpoint, rank: int, world_size: int) -> None:
        self.checkpoint = checkpoint
        self.world_size = world_size
        self.resized = world_size != checkpoint.world_size
        self._entries = checkpoint.entries(0 if self.resized else rank)
        self.pushed = PUSHED_LAYOUT in self._entries  # By `ckpt push`.
        names = [name for name in self._entries if name.startswith(SHARED_TREES)]
        if not names:
            self.root = self._guess()
            return
        if RANK_TREE in self._entries and not self.resized:
            names.append(RANK_TREE)
        try:
            trees = self._read_trees(names)
            self._own_trees = trees.pop(RANK_TREE, {})
            self.root, *others = (self._build(tree, "", "") for tree in trees.values())
        except MALFORMED as error:
            raise Corrupt(f"the checkpoint's tree is malformed: {error!r}") from error
        for other in others:
            _merge(self.root, other)

    def _read_trees(self, names: list[str]) -> dict[str, Any]:
        entries = [self._entries[name] for name in names]
        buffers = {entry.name: bytearray(entry.shape[0]) for entry in entries}
        views = [blob_view(e.name, buffers[e.name], e.flags) for e in entries]
        self.checkpoint.read(views, peek=True)
        records = {name: json.loads(data) for name, data in buffers.items()}
        if any(record["version"] > TREE_VERSION for record in records.values()):
            raise Error("the checkpoint was saved by a newer ckptd package; upgrade this one")
        return {name: record["tree"] for name, record in records.items()}

    def _build(self, tree: Tree, path: str, key: Key, depth: int = 0) -> Node:
        node = Node(tree[0], path, key, tree[1])
        _require(isinstance(node.info, dict), node, "no info")
        _require(depth <= MAX_DEPTH + 3, node, "too deep a place")  # A composite's parts are lower.
        if node.kind == "per_rank":
            _require(node.info["on_resize"] in ("error", "keep"), node, "no on_resize")
            if path in self._own_trees:
                node.own = self._build(self._own_trees[path], path, key, depth + 1)
        elif len(tree) == 2:
            node.entry = self._entries[path]
            _check_leaf(node)
        else:
            keys = [key for key, _ in tree[2]]
            _require(
                node.kind in (*MAPPINGS, *SEQUENCES, "composite", "object"), node, "the wrong kind"
            )
            _require({int, str}.issuperset(map(type, keys)), node, "a wrong key")
            _require(node.kind not in SEQUENCES or _is_numbered(keys), node, "a wrong index")
            siblings = set(keys)
            for inner_key, inner in tree[2]:
                part = segment(inner_key, siblings)
                node.children[part] = self._build(inner, join(path, part), inner_key, depth + 1)
        return node

    def _guess(self) -> Node:
        """Names come in order, so a leaf is placed before the names that it is a prefix of."""
        root = Node("dict", "")
        for name, entry in self._entries.items():
            if name.startswith(RESERVED):
                continue
            parent, parts = root, name.split("/", MAX_DEPTH)
            while len(parts) > 1:
                folder = Node("dict", join(parent.path, parts[0]), parts[0])
                folder = parent.children.setdefault(segment(parts[0]), folder)
                if folder.kind != "dict":
                    break
                parent, parts = folder, parts[1:]
            key = "/".join(parts)
            kind = "bytes" if entry.flags & abi.VIEW_BLOB else "torch"
            leaf = Node(kind, name, key, {"dtype": logical_dtype(entry)}, entry=entry)
            if entry.flags & abi.VIEW_PER_RANK:
                own = None if self.resized else leaf
                leaf = Node("per_rank", name, key, {"on_resize": "error"}, own=own)
            parent.children[segment(key)] = leaf
        return root


def _require(holds: bool, node: Node, what: str) -> None:
    if not holds:
        raise ValueError(f"{node.path[:200]} has {what}")


def _check_leaf(node: Node) -> None:
    assert node.entry is not None
    blob = bool(node.entry.flags & abi.VIEW_BLOB)
    _require(node.kind in (BLOBS if blob else ARRAYS), node, "the wrong kind")
    if not blob:
        _require(isinstance(node.info["dtype"], str), node, "no dtype")
        _require(node.kind == "torch" or "numpy" in node.info, node, "no descriptor")


def _merge(into: Node, other: Node) -> None:
    into.info = other.info | into.info
    for part, child in other.children.items():
        ours = into.children.setdefault(part, child)
        if ours is child:
            continue
        if bool(ours.entry) == bool(child.entry):
            _merge(ours, child)
        else:  # One rank had a leaf where another had a container. Neither is dropped.
            child.key = f"{child.key} ({child.kind})"
            into.children.setdefault(segment(child.key), child)
    if into.kind in SEQUENCES and not _is_numbered([one.key for one in into.children.values()]):
        into.kind = "dict"


def _is_numbered(keys: list[Key]) -> bool:
    return keys == list(range(len(keys)))
