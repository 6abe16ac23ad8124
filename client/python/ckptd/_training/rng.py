"""A process's random generators, as one plain value."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._state.paths import join
from .._state.restore_plan import RestorePlan
from .._state.stored import Node


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _map_arrays(state: Any, pack: bool) -> Any:
    """NumPy's state is nested dicts, with arrays in them that depend on its bit generator."""
    if isinstance(state, dict):
        return {key: _map_arrays(value, pack) for key, value in state.items()}
    if pack and isinstance(state, np.ndarray):
        return state.dtype.str, state.tobytes()
    return np.frombuffer(state[1], state[0]) if isinstance(state, tuple) else state


def get_state() -> list[Any]:
    version, words, gauss = random.getstate()
    state = {
        "python": (version, np.array(words, "<u4").tobytes(), gauss),
        "numpy": _map_arrays(np.random.get_state(legacy=False), pack=True),
        "cpu": _to_bytes(torch.get_rng_state()),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = [_to_bytes(one) for one in torch.cuda.get_rng_state_all()]
        state["gpu"] = torch.cuda.current_device()
    return list(state.items())


def set_state(items: list[Any]) -> list[str]:
    """Returns the generators that it left alone."""
    state = dict(items)
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    np.random.set_state(_map_arrays(state["numpy"], pack=False))
    torch.set_rng_state(_to_tensor(state["cpu"]))
    if "cuda" in state and torch.cuda.is_available():
        for gpu, one in zip(range(torch.cuda.device_count()), state["cuda"], strict=False):
            torch.cuda.set_rng_state(_to_tensor(one), gpu)
        # The rank may have moved to another GPU.
        torch.cuda.set_rng_state(_to_tensor(state["cuda"][state["gpu"]]))
        return []
    return ["cuda"] if "cuda" in state or torch.cuda.is_initialized() else []


def plan_restore(plan: RestorePlan, node: Node | None) -> Callable[[], None]:
    """Returns what sets the generators after the transfer."""
    own = plan.own(node, "keep") if node and node.kind == "per_rank" else None
    if own is None:
        if "rng" not in plan.left_alone:
            plan.left_alone.append("rng")
        return lambda: None
    state = plan.load(own, None)
    return lambda: plan.left_alone.extend(join("rng", name) for name in set_state(state()))
