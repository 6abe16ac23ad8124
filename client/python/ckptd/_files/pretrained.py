"""Writing a checkpoint's model as a folder for `from_pretrained`."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._errors import Error, InvalidArgument, Mismatch, list_some, quote
from .._leaves import tensors
from .._state.load_plan import LoadPlan
from .._state.stored import Node, StoredState
from .._training.names import also_unwrapped, by_name
from .._training.weights import weights_folder

_LARGEST_FILE = 2_000_000_000  # It is held in memory.
# Of the files beside a config: other weights, their indexes, and a training's own state.
_NOT_DESCRIPTION = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|ot|tflite)$|\.index\.|^\."
)


def _load(stored: StoredState, nodes: dict[str, Node]) -> dict[str, Any]:
    plan = LoadPlan(stored, stored.root)
    values = {name: plan.load(node, "cpu") for name, node in nodes.items()}
    plan.transfer(peek=True)
    return {name: value() for name, value in values.items()}


def _inside(folder: Path, name: str) -> Path:
    """A checkpoint's names are not trusted."""
    if not name.isprintable() or "/" in name or name.startswith(".") or not name:
        raise Error(f"the checkpoint has a file named {quote(name)}, which is not safe to write")
    return folder / name


def _write_files(stored: StoredState, nodes: dict[str, Node], folder: Path) -> None:
    for name, node in nodes.items():
        if node.kind == "bytes":
            _inside(folder, name).write_bytes(_load(stored, {name: node})[name])
        elif node.kind == "dict":
            _inside(folder, name).mkdir()
            _write_files(stored, by_name(node), folder / name)


def _copy_description(source: Path, folder: Path, dtype: str) -> None:
    if not (source / "config.json").is_file():
        raise InvalidArgument(f"{quote(str(source))} has no config.json")
    for path in source.iterdir():
        if path.is_file() and not _NOT_DESCRIPTION.search(path.name):
            (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((folder / "config.json").read_bytes())
    config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _skeleton(folder: Path) -> Any:
    """The configured model with no memory, or None if its code is not transformers' own."""
    import transformers

    names = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    kind: Any = getattr(transformers, str(names[0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    model: Any = kind
    with torch.device("meta"):
        return model(model.config_class.from_pretrained(folder))


def _starts_of_parts(name: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", name))]


def _fitted(
    stored: StoredState, nodes: dict[str, Node], model: Any, notes: list[str]
) -> dict[str, Node]:
    """The model's own tensors, out of whatever module held it, and the tied ones once."""
    state = model.state_dict(keep_vars=True)
    firsts = {id(one): name for name, one in reversed(state.items())}
    needed = [name for name, one in state.items() if firsts[id(one)] == name]
    if adapted := [name for name in nodes if ".base_layer." in name]:
        raise Error(
            f"the model has PEFT's layers, as in {quote(adapted[0])}, and only ckptd.hf.attach "
            "records their config; resume the job, and call the model's save_pretrained"
        )
    # from_pretrained also takes the base model's names, with no head before them.
    known = {*needed, *(name.removeprefix(f"{model.base_model_prefix}.") for name in needed)}
    cuts = ((name[:at], name[at:]) for name in nodes for at in _starts_of_parts(name))
    scores = Counter(prefix for prefix, rest in cuts if rest in known)
    if not scores:
        raise Mismatch(
            f"the config is of a {type(model).__name__}, which has {list_some(needed, 3)}, and the "
            f"checkpoint has {list_some(list(nodes), 3)}"
        )
    most = max(scores.values())
    best = sorted(one for one in scores if scores[one] == most)
    prefix = best[0]
    if not all(one.startswith(prefix) for one in best):
        raise InvalidArgument(
            f"the checkpoint has such a model under each of {list_some(best)}; choose one with "
            "--prefix"
        )
    if lacking := [name for name in needed if prefix + name not in nodes]:
        notes.append(
            f"the config is of a {type(model).__name__}, and these of its weights are missing or "
            f"have other names: {list_some(lacking)}"
        )
        under = (name for name in nodes if name.startswith(prefix))
        return {name.removeprefix(prefix): nodes[name] for name in under}
    own = {name: nodes[prefix + name] for name in state if prefix + name in nodes}
    if outside := [name for name in nodes if name.removeprefix(prefix) not in own]:
        notes.append(f"left out, as no part of {type(model).__name__}: {list_some(outside)}")
    for name in own.keys() - needed:
        pair = _load(stored, {"copy": own[name], "first": own[firsts[id(state[name])]]})
        if torch.equal(pair["copy"], pair["first"]):
            del own[name]
    return own


def _size(node: Node) -> int:
    return torch.Size(node.shape).numel() * tensors.dtype_of(node.info, node.path).itemsize


def _shards(nodes: dict[str, Node]) -> Iterator[dict[str, Node]]:
    shard: dict[str, Node] = {}
    size = 0
    for name, node in nodes.items():
        if shard and size + _size(node) > _LARGEST_FILE:
            yield shard
            shard, size = {}, 0
        shard[name], size = node, size + _size(node)
    yield shard


def _write_tensors(stored: StoredState, nodes: dict[str, Node], path: Path) -> None:
    import safetensors.torch

    safetensors.torch.save_file(_load(stored, nodes), path, {"format": "pt"})
    path.chmod(next(path.parent.glob("*config.json")).stat().st_mode)  # It is made private.


def _write_weights(stored: StoredState, nodes: dict[str, Node], folder: Path) -> None:
    shards, index = list(_shards(nodes)), dict[str, str]()
    if len(shards) == 1:
        _write_tensors(stored, nodes, folder / "model.safetensors")
        return
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_tensors(stored, shard, folder / name)
        index |= dict.fromkeys(shard, name)
    listing = {"metadata": {"total_size": sum(map(_size, nodes.values()))}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")


def _write_adapters(stored: StoredState, nodes: dict[str, Node], folder: Path) -> None:
    adapters = json.loads(_load(stored, {"": stored.root.children["adapters"]})[""])
    for place, names in adapters.items():
        if computed := [key for key, name in names.items() if name not in nodes]:
            raise Error(
                f"PEFT computes {list_some(computed)} as it writes such an adapter; resume the "
                "run in its Trainer, and call save_model"
            )
        inner = _inside(folder, place.rstrip("/")) if place else folder
        chosen = {key: nodes[name] for key, name in names.items()}
        _write_tensors(stored, chosen, inner / "adapter_model.safetensors")


def write_pretrained(
    stored: StoredState, folder: Path, config: Path | None, prefix: str, notes: list[str]
) -> None:
    """`config` is a folder with a config.json, for a checkpoint that has none."""
    parts, entries = stored.root.children, by_name(weights_folder(stored))
    if subclassed := [name for name, node in entries.items() if node.kind == "composite"]:
        raise Error(f"safetensors cannot hold {list_some(subclassed)}; use --format torch")
    nodes = {name: node for name, node in entries.items() if node.kind == "torch"}
    if "adapters" in parts:
        _write_files(stored, by_name(parts["files"]), folder)
        _write_adapters(stored, nodes, folder)
        return
    plain = {id(node): name for name, node in reversed(also_unwrapped(nodes).items())}
    nodes = {
        name.removeprefix(prefix): node
        for node in nodes.values()
        if (name := plain[id(node)]).startswith(prefix)
    }
    if not nodes:
        raise Mismatch(f"the checkpoint has no weights{f' under {quote(prefix)}' * bool(prefix)}")
    if config:
        _copy_description(config, folder, max(nodes.values(), key=_size).info["dtype"])
    elif stored.pushed:
        files = by_name(stored.root).items()
        wanted = {name: one for name, one in files if not _NOT_DESCRIPTION.search(name)}
        _write_files(stored, {name: one for name, one in wanted.items() if one.entry}, folder)
    elif "trainer" in parts:
        _write_files(stored, by_name(parts.get("files")), folder)
    if not (folder / "config.json").exists():
        raise InvalidArgument(
            "the checkpoint has no config.json; give a folder that has the model's with --config"
        )
    if (model := _skeleton(folder)) is not None:
        nodes = _fitted(stored, nodes, model, notes)
    _write_weights(stored, nodes, folder)
