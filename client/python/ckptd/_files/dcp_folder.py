"""Reading a folder of torch.distributed.checkpoint's, without running any code from it."""

from __future__ import annotations

import io
import pathlib
import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

from .._errors import Error, quote
from .._leaves.pickles import open_pickle
from .scratch import Scratch

# What DCP's metadata is made of, besides dtypes.
_CLASSES = {
    metadata.__name__: (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "collections": ("OrderedDict",),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return pathlib.PurePath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it has a {module}.{name}, and opening that could run code")


def _read_metadata(folder: Path) -> Any:
    path = folder / ".metadata"
    try:
        found = _MetadataUnpickler(io.BytesIO(path.read_bytes())).load()
        files = {info.relative_path for info in found.storage_data.values()}
    except Exception as error:
        raise Error(f"cannot read {quote(str(path))}: {error}") from error
    for name in files:
        if Path(name).name != name or not (folder / name).is_file():
            raise Error(f"{quote(str(path))} lists {quote(name)}, which is missing from the folder")
    return found


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.checked = _read_metadata(folder)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self.checked


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        self.values[name] = open_pickle(value.read(), name)


def read_dcp_folder(folder: Path) -> dict[str, Any]:
    """Its tensors are whole, and lie in a temporary file."""
    reader, planner = _Reader(folder), _Planner()
    entries = reader.checked.state_dict_metadata
    forms = {
        name: (one.size, one.properties.dtype)
        for name, one in entries.items()
        if isinstance(one, metadata.TensorStorageMetadata)
    }
    for name, (size, _) in forms.items():
        if sum(chunk.sizes.numel() for chunk in entries[name].chunks) < size.numel():
            raise Error(f"{quote(str(folder))} has only a part of {quote(name)}")
    scratch = Scratch(Path(tempfile.gettempdir()), forms.values())
    flat = {name: scratch.take(*forms[name]) if name in forms else None for name in entries}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(flat, storage_reader=reader, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        ((cause, _),) = failure.failures.values()
        raise Error(f"cannot read {quote(str(folder))}: {cause}") from cause
    places = reader.checked.planner_data or {}
    return unflatten_state_dict(
        flat | planner.values, {one: places.get(one, (one,)) for one in flat}
    )
