"""`async_save` with DCP's process checkpointer, which pickles the writer and state for a helper.

The state has been captured by then, and the save goes on in the training process. So the helper
gets only the state's outline, to plan from. Its verdict comes back in the metadata, and unpickling
that commits the save.
"""

from __future__ import annotations

from typing import Any

import torch

from ..._leaves import wrappers
from ..._run.save_task import SaveTask

_waiting: dict[tuple[str, int], SaveTask] = {}  # By URL and step.


def hand_over(url: str, task: SaveTask) -> None:
    for key in [key for key, other in _waiting.items() if other.done()]:
        del _waiting[key]
    _waiting[url, task.step] = task


class Verdict:
    """That DCP has found nothing wrong with the save, on any rank."""

    def __init__(self, url: str, step: int) -> None:
        self._key = url, step

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._key


def _arrive(url: str, step: int) -> Verdict:
    """It passes through the other ranks' helpers too, which have no such save."""
    if task := _waiting.pop((url, step), None):
        task.commit()
        task.result()
    return Verdict(url, step)


class Outline(dict[str, Any]):
    """New containers around the same leaves, for DCP to plan from while the caller's change."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(_map_leaves(state, lambda leaf: leaf))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling a tensor for another process would move it to shared memory, under the job."""
        return dict, (_map_leaves(self, _without_data),)


def _map_leaves(state: Any, change: Any) -> Any:
    if isinstance(state, dict):
        return {key: _map_leaves(value, change) for key, value in state.items()}
    return [_map_leaves(one, change) for one in state] if isinstance(state, list) else change(state)


def _without_data(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or hasattr(leaf, "local_shards"):
        return leaf
    empty = torch.empty(wrappers.local_part(leaf).shape, dtype=leaf.dtype, device="meta")
    if not wrappers.is_dtensor(leaf):
        return empty
    whole: Any = leaf
    return type(whole).from_local(
        empty, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
    )
