"""`python -m ckptd import`."""

from __future__ import annotations

import argparse
import json
import pathlib
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from .._errors import Error, quote
from .._run.options import ConnectionOptions
from .._run.run import open as open_run
from .._run.urls import split_step
from .training_state import from_file

# Training scripts often save these. Making one runs nothing.
_HARMLESS: list[Any] = [argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath]
_WEIGHTS = "pytorch_model.bin"


def _read_file(path: Path) -> dict[Any, Any]:
    """Its tensors are mapped."""
    if path.suffix == ".safetensors":
        raise Error(f"{quote(str(path))} is a safetensors file; store it with ckpt push")
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise Error(
                f"{quote(str(path))} is a bare pickle, as PyTorch wrote before 1.6, and opening it "
                "could run code; if you trust it, torch.load it and torch.save it again"
            )
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise Error(
                f"{quote(str(path))} has a {found[1]}, and opening that could run code; load it in "
                "a program that trusts it, and save only its tensors and plain values"
            ) from error
        raise Error(f"{quote(str(path))} is not a whole file from torch.save") from error
    if not isinstance(state, dict) or not state:
        raise Error(f"{quote(str(path))} holds {'nothing' if state == {} else 'no dict'}")
    return state


def _read_shards(index: Path) -> dict[Any, Any]:
    try:
        places = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{quote(str(index))} is no index of weights: {error!r}") from error
    files = {name: _read_file(index.parent / Path(name).name) for name in set(places.values())}
    for name, file in places.items():
        if name not in files[file]:
            raise Error(f"{quote(file)} lacks {quote(name)}, which the index puts there")
    return {name: files[file][name] for name, file in places.items()}


def _read(path: Path) -> dict[Any, Any]:
    if not path.is_dir():
        if re.search(r"-\d{5}-of-(?!00001)\d{5}\.bin$", path.name):
            raise Error(f"{quote(str(path))} is only a part of a model; import its folder")
        return _read_file(path)
    if (path / ".metadata").exists():
        from .dcp_folder import read_dcp_folder

        state = read_dcp_folder(path)
        if (path / "meta.pt").exists():  # Lightning's sharded strategies keep the rest there.
            state = _with_lightning(state, _read_file(path / "meta.pt"))
        return state
    if (path / _WEIGHTS).exists():
        return _read_file(path / _WEIGHTS)
    if (index := path / f"{_WEIGHTS}.index.json").exists():
        return _read_shards(index)
    raise Error(
        f"{quote(str(path))} has neither DCP's .metadata nor a {_WEIGHTS}; name a file, or store a "
        "folder of safetensors with ckpt push"
    )


def _with_lightning(state: dict[str, Any], rest: dict[Any, Any]) -> dict[Any, Any]:
    optimizers = [state[key] for key in sorted(state) if re.fullmatch(r"optimizer_\d+", key)]
    weights = state.get("state_dict", state.get("model"))
    return rest | {"state_dict": weights, "optimizer_states": optimizers}


def import_path(path: Path, url: str, overwrite: bool, options: ConnectionOptions) -> int:
    """Returns the step: the URL's, or else the file's, or else the run's next."""
    run_url, step = split_step(url)
    with open_run(run_url, group=None, **options) as run:
        with torch.serialization.safe_globals(_HARMLESS):
            state, named = from_file(_read(path))
        if step is None and (step := named) is None:
            step = 0 if (latest := run.latest()) is None else latest + 1
        run.save(state, step, overwrite=overwrite)
    return step
