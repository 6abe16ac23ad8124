"""`python -m ckptd export`."""

from __future__ import annotations

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._errors import Error, list_some
from .._run.client import RunClient
from .._run.options import ConnectionOptions
from .._run.urls import split_step
from .._state.stored import StoredState
from .._training.layout import find_parts
from .new_path import new_file, new_folder
from .plain import PlainPlan, tensors_under
from .pretrained import write_pretrained
from .scratch import Scratch
from .training_state import to_file


@contextlib.contextmanager
def _found(url: str, options: ConnectionOptions) -> Iterator[StoredState]:
    """As rank 0 of the job that saved it sees it."""
    run, step = split_step(url)
    with contextlib.closing(RunClient.open_reader(run, options)) as client:
        checkpoint = client.look_up(step)
        with contextlib.closing(checkpoint):
            yield StoredState(checkpoint, 0, checkpoint.world_size)


def _whole_state(stored: StoredState, folder: Path, by_name: bool, notes: list[str]) -> Any:
    root = stored.root
    if cut := [one.path for one in root.units() if one.layout == "shards"]:
        raise Error(
            f"{list_some(cut)} are shards of a tensor subclass, which cannot be joined; resume "
            "with the same sharding, and write the file from that job"
        )
    plan = PlainPlan(stored, Scratch(folder, tensors_under(root)))
    plan.open_pickles()
    value = plan.load(root, "cpu")
    plan.transfer(peek=True)
    state = plan.loadable(value())
    if plan.changed:
        notes.append(f"written as tensors or plain values: {list_some(sorted(plan.changed))}")
    own = [one.path for one in root.units() if one.own and one.path != "position"]
    if own and stored.world_size > 1:
        notes.append(f"these differ between ranks, and are those of rank 0: {list_some(own)}")
    if stored.pushed:
        return {"model": {name: one for name, one in state.items() if torch.is_tensor(one)}}
    if find_parts(root).foreign and "lightning" not in root.children:
        return state
    return to_file(state, stored.checkpoint.step, by_name)


def export(
    url: str, path: Path, form: str, config: Path | None, prefix: str, options: ConnectionOptions
) -> tuple[int, list[str]]:
    """Returns the step, and what the user may not expect."""
    notes: list[str] = []
    if form == "hf" and importlib.util.find_spec("transformers") is None:
        raise Error("--format hf needs the package transformers; install it with pip")
    with _found(url, options) as stored:
        if form == "torch":
            with new_file(path) as partial:
                torch.save(_whole_state(stored, path.parent, False, notes), partial)
        elif form == "dcp":
            import torch.distributed.checkpoint as dcp

            with new_folder(path) as partial, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                state = _whole_state(stored, path, True, notes)
                dcp.save(state, storage_writer=dcp.FileSystemWriter(partial), no_dist=True)
        else:
            with new_folder(path) as partial:
                write_pretrained(stored, partial, config, prefix, notes)
        return stored.checkpoint.step, notes
