"""vLLM's `--load-format ckptd`."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group, model_parallel_is_initialized
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._errors import InvalidArgument
from ..._run.client import RunClient
from ..._run.options import ConnectionOptions
from ..._run.urls import split_step
from ..._state.load_plan import Boxes
from ..._state.paths import join
from ..._state.read_ahead import read_tensors
from .weights import own_tensors

_OWN_KEYS = ("url", "select", "device", *ConnectionOptions.__annotations__)

_last: dict[str, tuple[str, int]] = {}  # By URL, for drafts: the main model's origin.


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """It replaces only the source of the weights, so vLLM still checks that all were loaded."""

    def __init__(self, load_config: Any) -> None:
        given = load_config.model_loader_extra_config
        if not isinstance(given, dict) or "url" not in given:
            raise InvalidArgument(
                "--load-format ckptd needs --model-loader-extra-config "
                """'{"url": "ckpt://HOST/RUN[@STEP]"}'"""
            )
        self._options: Any = {key: given[key] for key in _OWN_KEYS if key in given}
        self._url, self._step = split_step(self._options.pop("url"))
        self._select = self._options.pop("select", "")
        self._device = self._options.pop("device", None)
        rest = copy.copy(load_config)
        rest.model_loader_extra_config = {k: v for k, v in given.items() if k not in _OWN_KEYS}
        self._boxes: dict[str, Boxes] = {}
        super().__init__(rest)

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download, so it checks that the checkpoint is there."""
        with self._open() as client, client.find(self._step):
            pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        """In the first load of a model that is divided, each rank reads only its own boxes."""
        if not hasattr(model, "_ckptd_origin") and _is_divided():
            with self._open() as client:
                main, step = self._origin(client, model_config, model)
                if model_config.model == main and not getattr(model, "secondary_weights", ()):
                    self._boxes = _find_boxes(client, step, self._select, model)
        try:
            super().load_weights(model, model_config)
        finally:
            self._boxes = {}

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        device = self._device or ("cuda" if torch.cuda.is_initialized() else "cpu")
        with self._open() as client:
            main, step = self._origin(client, model_config, model)
            if model_config.model != main:
                yield from self._for_files().get_all_weights(model_config, model)
                return
            if self.load_config.safetensors_load_strategy == "torchao":
                raise InvalidArgument(
                    "--load-format ckptd cannot rebuild the tensors that torchao has flattened "
                    f"for safetensors; use `ckpt pull {client.url}@{step} DIR`, and serve DIR"
                )
            yield from _weights(client, step, self._select, device, boxes=self._boxes)
            for source in getattr(model, "secondary_weights", ()):
                if source.model_or_path != model_config.model:
                    weights = self._for_files()._get_weights_iterator(source)
                else:
                    folder = getattr(source, "subfolder", None)
                    select = join(self._select, folder) if folder else self._select
                    weights = _weights(client, step, select, device, source.prefix)
                yield from weights

    def _origin(self, client: RunClient, model_config: Any, model: Any) -> tuple[str, int]:
        """The main model, and its step. vLLM may later reload a part, which must be of the same."""
        if not hasattr(model, "_ckptd_origin"):
            if model_config.runner_type != "draft":
                step = self._step if self._step is not None else _agreed_latest(client)
                _last[self._url] = model_config.model, step
            model._ckptd_origin = _last.get(self._url, ("", 0))
        origin: tuple[str, int] = model._ckptd_origin
        return origin

    def _open(self) -> contextlib.closing[RunClient]:
        return contextlib.closing(RunClient.open_reader(self._url, self._options))

    def _for_files(self) -> Any:
        """For weights that are in another repository, such as a draft model's."""
        config = copy.copy(self.load_config)
        config.load_format = "auto"
        return DefaultModelLoader(config)


def _agreed_latest(client: RunClient) -> int:
    """A commit could land between the look-ups of two of the model's workers."""
    with client.find(None) as stored:
        step: int = stored.checkpoint.step
    if model_parallel_is_initialized():
        if get_dp_group().world_size > 1:  # They share experts, and may start at any time.
            raise InvalidArgument(f"with data parallelism, name the step: {client.url}@{step}")
        for group in (get_tp_group(), get_pp_group()):
            step = group.broadcast_object(step)
    return step


def _is_divided() -> bool:
    return model_parallel_is_initialized() and any(
        group.world_size > 1 for group in (get_tp_group(), get_pp_group(), get_dp_group())
    )


def _find_boxes(client: RunClient, step: int, select: str, model: Any) -> dict[str, Boxes]:
    """With a vLLM that cannot trace a load, every tensor is needed whole."""
    if not importlib.util.find_spec("vllm.model_executor.model_loader.reload.plan"):
        return {}
    from .boxes import own_boxes

    with client.find(step) as stored:
        boxes = own_boxes(model, own_tensors(stored, select).children)
    get_tp_group().barrier()  # The server shares its work among readers that keep together.
    return boxes


def _weights(
    client: RunClient,
    step: int,
    select: str,
    device: str,
    prefix: str = "",
    boxes: dict[str, Boxes] | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    with contextlib.ExitStack() as stack:
        stored = stack.enter_context(client.find(step))
        root = own_tensors(stored, select)
        tensors = read_tensors(stored, root, device, stack.pop_all(), boxes)
    with contextlib.closing(tensors):
        for name, tensor in tensors:
            yield prefix + name, tensor
