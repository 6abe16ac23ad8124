"""The names of the tensors that optimizers train."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from .._errors import InvalidArgument
from .._native.views import Shape
from . import fsdp1
from .names import dotted, plain_name


class ParameterNames:
    """Make it while the models are sharded."""

    def __init__(self, models: list[Module], extras: Iterable[tuple[str, Any]]) -> None:
        self._names: dict[int, str] = {}
        self._flat: dict[int, tuple[list[fsdp1.Span], Shape]] = {}
        for prefix, item in [*extras, *(("", model) for model in models)]:
            if isinstance(item, torch.Tensor):
                self._names[id(item)] = prefix
            elif isinstance(item, Module):
                for name, parameter in item.named_parameters():
                    self._names[id(parameter)] = dotted(prefix, plain_name(item, name))
        for model in models:
            self._flat |= fsdp1.spans_of_parameters(model)

    def of(self, parameter: torch.Tensor) -> list[str]:
        """A flat parameter has several."""
        if flat := self.flat(parameter):
            return [span.name for span in flat[0]]
        if id(parameter) not in self._names:
            raise InvalidArgument(
                "the optimizer has a parameter that no model has; give model= every module that it "
                "trains, or put the tensor in extra=, and make the optimizer after sharding them"
            )
        return [self._names[id(parameter)]]

    def flat(self, parameter: torch.Tensor) -> tuple[list[fsdp1.Span], Shape] | None:
        """Under FullyShardedDataParallel: its spans, and its shape on this rank."""
        return self._flat.get(id(parameter))

    def by_group(self, optimizer: Any) -> list[list[str]]:
        return [
            [name for parameter in group["params"] for name in self.of(parameter)]
            for group in optimizer.param_groups
        ]
