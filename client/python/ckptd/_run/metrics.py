"""The numbers that describe a checkpoint, such as its loss."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from .._errors import InvalidType, quote
from .._native import abi
from .._native.arguments import c_string

Metrics = Mapping[str, SupportsFloat]


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidType(
        f"the metric {quote(name)} must be one number, not this {type(value).__name__}"
    )


def add_metrics(metrics: Metrics | None, options: abi.SaveOptions) -> None:
    if metrics is None:
        return
    if not isinstance(metrics, Mapping):
        raise InvalidType(f"metrics must be a dict of numbers, not {type(metrics).__name__}")
    each = [
        abi.Metric(c_string(name, "a metric's name"), _number(name, value))
        for name, value in metrics.items()
    ]
    options.metrics, options.metric_count = (abi.Metric * len(each))(*each), len(each)
