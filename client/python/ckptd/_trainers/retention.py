"""Removing the checkpoints that a trainer no longer wants.

The server's rules cannot say what trainers do, such as "three in all, with the best among them",
or the best by several metrics. So rank 0 removes steps, and only behind a save that is durable.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

from .._errors import Error, NotFound
from .._log import log
from .._native.listing import CheckpointInfo
from .._run.options import OpenOptions, best_rule, run_fields
from .._run.run import open as open_run
from .._run.save_task import SaveTask

BestRule = tuple[int, str, bool]  # How many, by which metric, and whether the highest is the best.


class Keep(NamedTuple):
    """The latest checkpoint always stays."""

    total: int | None  # The newest fill up to so many in all. None: the trainer sets no limit.
    best: Collection[BestRule] = ()
    steps: Collection[int] = ()
    exempt: Callable[[int], bool] = lambda _: False  # These stay beyond the total.


def best_steps(listed: list[CheckpointInfo], rule: BestRule) -> list[int]:
    """The best comes first, and of equal ones the earlier."""
    count, metric, highest = rule
    values = {one.step: one.metrics.get(metric, math.nan) for one in listed if not one.damaged}
    ranked = [step for step, value in values.items() if not math.isnan(value)]
    return sorted(ranked, key=values.__getitem__, reverse=highest)[:count]


def without_rules(options: OpenOptions) -> OpenOptions:
    """On the server they would remove what the trainer keeps."""
    return cast(OpenOptions, {key: one for key, one in options.items() if "keep_" not in key})


class Retention:
    """A checkpoint stays if the trainer keeps it, or a `keep_` option does, or it is pinned."""

    def __init__(self, url: str, options: OpenOptions) -> None:
        fields = run_fields(options)
        self._last, self._every = fields["keep_last"], fields["keep_every"]
        self._best = [rule for rule in [best_rule(options)] if rule and rule[0]]
        self._url = url
        self._options: OpenOptions = {**without_rules(options), "group": None}
        self._thread = ThreadPoolExecutor(1, "ckptd-retention")

    def apply_behind(self, task: SaveTask, keep: Keep) -> None:
        if keep.total is not None or self._last or self._every or self._best:
            self._thread.submit(self._apply, task, keep)

    def close(self) -> None:
        self._thread.shutdown()

    def unwanted(self, listed: list[CheckpointInfo], keep: Keep) -> list[int]:
        sound = [one.step for one in listed if not one.damaged]
        kept = {*sound[-1:], *(step for step in sound if step in keep.steps)}
        kept.update(step for rule in keep.best for step in best_steps(listed, rule))
        newest = [step for step in reversed(sound) if step not in kept]
        kept.update(newest[: max(0, (keep.total or 0) - len(kept))])
        kept.update(step for rule in self._best for step in best_steps(listed, rule))
        kept.update(sound[-self._last :] if self._last else ())
        kept.update(step for step in sound if self._every and step % self._every == 0)
        kept.update(filter(keep.exempt, sound))
        return [one.step for one in listed if one.step not in kept and not one.pinned]

    def _apply(self, task: SaveTask, keep: Keep) -> None:
        while not task.done():  # The training thread's own wait must stay the only one.
            time.sleep(0.02)
        if task.failure_so_far():
            return
        try:
            with open_run(self._url, **self._options) as run:
                listed = [one for one in run.checkpoints() if one.step <= task.step]
                for step in self.unwanted(listed, keep):
                    run.remove(step)
        except Error as error:
            if not isinstance(error, NotFound):
                log(logging.WARNING, f"{self._url}: old steps stay until the next save: {error}")
