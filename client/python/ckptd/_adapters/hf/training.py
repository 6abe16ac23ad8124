"""One call of a Trainer's `train`."""

from __future__ import annotations

import json
import logging
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import transformers

from ..._log import log
from ..._trainers.retention import BestRule, Keep, best_steps
from ..._trainers.run import Source, TrainerRun
from ..._training import rng
from ..._training.state import TrainingState
from .description import Adapters, files_of

PARTS = "trainer", "files", "adapters"


def _best_rule(args: Any) -> BestRule | None:
    if (metric := args.metric_for_best_model) is None:
        return None
    return 1, "eval_" + metric.removeprefix("eval_"), bool(args.greater_is_better)


def _metrics(state: Any, evaluation: dict[str, Any], needed: list[str]) -> dict[str, Any]:
    """This step's loss and evaluation, without the timings."""
    found = dict(evaluation)
    for entry in reversed(state.log_history):
        if entry.get("step") != state.global_step:
            break
        found |= {name: entry[name] for name in entry.keys() & {"loss"}}
    results = [name for name in found if not name.endswith(("time", "_per_second", "epoch"))]
    return {name: found[name] for name in (*needed, *results) if name in found}


class Training(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(
        self,
        trainer: Any,
        run: TrainerRun,
        source: Source | None,
        extra: MutableMapping[str, Any] | None,
    ) -> None:
        self._trainer, self._run, self.source, self._extra = trainer, run, source, extra
        self._optimizer: object = None  # Of the state.
        self._generators: list[Any] = []
        self._first_step = 0
        self.evaluations: dict[int, dict[str, Any]] = {}  # The last, by its step.
        self._description: dict[str, Any] = {}

    def write_trainer_state(self, folder: str) -> None:
        """The Trainer reads that file from a folder, whatever is overridden."""
        assert self.source
        text = self._run.read(self.source, "trainer")
        self.source.require_step(json.loads(text)["global_step"])
        Path(folder, "trainer_state.json").write_bytes(text)

    def resume(self) -> None:
        assert self.source
        self._bind()
        self._run.resume(self.source, self._state)
        self._generators, self._first_step = rng.get_state(), self._trainer.state.global_step

    def set_generators(self) -> None:
        """The Trainer asks for that once it has skipped the data that it has seen."""
        rng.set_state(self._generators)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._bind()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._run.release()  # Until now, the search for a batch size may resume again.

    def save(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        if self.source and state.global_step == self._first_step:
            return  # A job that had finished has been started again.
        self._trainer.store_flos()
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = None  # It was a folder from before `attach`, if any.
        rules = [rule for rule in [_best_rule(args)] if rule]
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        metrics = _metrics(
            state, self.evaluations.get(state.global_step, {}), [metric for _, metric, _ in rules]
        )
        self._run.save(state.global_step, self._parts, metrics, Keep(limit, rules))

    def on_train_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        client = self._run.client
        client.wait()
        if (rule := _best_rule(args)) is None or state.best_model_checkpoint is not None:
            return
        with client.group.together():
            found = best_steps(client.checkpoints(), rule) if client.rank == 0 else []
            if args.load_best_model_at_end and client.rank == 0 and not found:
                log(logging.WARNING, f"{client.url}: no step has {rule[1]}, so none is loaded")
        for step in json.loads(client.group.broadcast(json.dumps(found).encode())):
            state.best_model_checkpoint = f"{client.url}@{step}"
            if args.load_best_model_at_end:
                model = TrainingState(self._trainer.model_wrapped, None, None, self._is_frozen)
                self._run.restore_model(self._run.find(state.best_model_checkpoint), model)
                if client.rank == 0:
                    log(logging.INFO, f"{client.url}: loaded the best model, of step {step}")

    def _is_frozen(self, name: str) -> bool:
        return name in self._adapters.frozen

    def _bind(self) -> None:
        """The search for a batch size starts over with a new optimizer."""
        trainer = self._trainer
        if self._optimizer is trainer.optimizer:
            return
        self._optimizer = trainer.optimizer
        model = trainer.accelerator.unwrap_model(trainer.model_wrapped, keep_torch_compile=False)
        self._adapters = Adapters(trainer.model_wrapped, model)
        extra = {"scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            extra["scaler"] = trainer.accelerator.scaler
        if self._extra is not None:
            extra["user"] = self._extra
        self._state = TrainingState(
            trainer.model_wrapped, trainer.optimizer, extra, self._is_frozen
        )
        self._run.bind(self._state)
        with self._run.client.group.together():
            if self._run.client.rank == 0:
                processor = trainer.processing_class or getattr(
                    trainer.data_collator, "tokenizer", None
                )
                self._description = {"files": files_of(model, processor)}
                if self._adapters.names:
                    self._description["adapters"] = json.dumps(self._adapters.names).encode()

    def _parts(self) -> dict[str, Any]:
        edit = self._adapters.without_frozen if self._adapters.frozen else None
        parts = self._state.collect(edit=edit)
        if self._trainer.args.save_only_model:
            del parts["optimizer"]
        if self._run.client.rank == 0:
            parts |= {"trainer": self._trainer_state(), **self._description}
        return parts

    def _trainer_state(self) -> bytes:
        trainer = self._trainer
        stateful = [
            one
            for one in (*trainer.callback_handler.callbacks, trainer.control)
            if isinstance(one, transformers.trainer_callback.ExportableState)
        ]
        callbacks = transformers.TrainerState(stateful_callbacks=stateful).stateful_callbacks
        fields = {name: getattr(trainer.state, name) for name in trainer.state.__dataclass_fields__}
        return json.dumps(fields | {"stateful_callbacks": callbacks}).encode()
