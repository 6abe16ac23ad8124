"""How far each rank has come in its data, and what that means under another parallelism."""

from __future__ import annotations

import collections
import itertools
import json
import logging
from typing import Any

from ..._log import log
from ..._state.markers import PerRank
from ..._trainers.run import Source, TrainerRun

ENGINE, LOADER = "train_state", "dataloader"


class Position:
    """Making it is collective. `states` are the objects that TorchTitan wants saved."""

    def __init__(self, run: TrainerRun, states: dict[str, Any]) -> None:
        self._run, self._states, self._engine = run, states, states[ENGINE]
        context = self._engine.parallelism_context
        mesh = context.get_mesh("dp") if context.dp_enabled else None
        self._dp_rank = mesh.get_local_rank() if mesh else 0
        ranks = run.client.group.broadcast(json.dumps(mesh.mesh.tolist() if mesh else [0]).encode())
        # One rank for each share of the data, and how many ranks divide a share's tokens.
        self.layout = {"dp_ranks": json.loads(ranks), "cp": context.cp}

    def state(self, with_loader: bool) -> PerRank[dict[str, Any]]:
        names = [ENGINE, LOADER] if with_loader and LOADER in self._states else [ENGINE]
        return PerRank({name: self._states[name].state_dict() for name in names}, "keep")

    def restore(self, source: Source, layout: dict[str, Any], wanted: dict[str, Any]) -> None:
        """Collective. `layout` is the checkpoint's, and `wanted` has the states to restore."""
        before, now = len(layout["dp_ranks"]), len(self.layout["dp_ranks"])
        stored = self._run.read_as(
            source, "position", layout["dp_ranks"][self._dp_rank if before == now else 0]
        )
        if not self._engine.config.checkpointer.load_only:
            source.require_step(stored[ENGINE]["step"])
        tokens = stored[ENGINE]["ntokens_seen"] * layout["cp"] * before // now
        with self._run.client.group.together():
            if ENGINE in wanted:
                seen = {"ntokens_seen": tokens // self.layout["cp"]}
                self._engine.load_state_dict(stored[ENGINE] | seen)
            if LOADER in wanted and before == now:
                wanted[LOADER].load_state_dict(stored[LOADER])
            elif LOADER in wanted:
                self._skip(wanted[LOADER], tokens, before)

    def _skip(self, loader: Any, tokens: int, before: int) -> None:
        """A loader's state fits only the share of the data that it was made for."""
        count = tokens // self._engine.config.training.num_tokens_per_microbatch_per_dp_rank
        if self._run.client.rank == 0:
            log(
                logging.WARNING,
                f"{self._run.client.url}: the data was divided among {before} ranks, and now among "
                f"{len(self.layout['dp_ranks'])}, so each reads and drops {count} microbatches, "
                "and some samples of this epoch will come twice or not at all",
            )
        collections.deque(itertools.islice(loader, count), maxlen=0)
