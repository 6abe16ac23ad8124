"""What a checkpoint needs besides the weights to become a folder for `from_pretrained`."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from ..._training.modules import is_weight, state_dict_of
from ..._training.names import plain_name


def _folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


def _own_class(model: Any) -> type:
    """FSDP2 gives a model a class of its own making."""
    return next(one for one in type(model).__mro__ if not one.__module__.startswith("torch."))


def _write_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [_own_class(model).__name__], model.dtype
    if model._auto_class is not None:  # Its code came with it.
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))


def _write_adapter_configs(model: Any, folder: str) -> None:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    kind = _own_class(base)
    for name, own in model.peft_config.items():
        config = copy.copy(own)
        config.inference_mode = True
        config.base_model_name_or_path = own.base_model_name_or_path or getattr(
            base, "name_or_path", None
        )
        mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(
            Path(folder, _folder_of(name)), auto_mapping_dict=None if own.task_type else mapping
        )


def _contents(folder: Path) -> dict[str, Any]:
    return {
        path.name: _contents(path) if path.is_dir() else path.read_bytes()
        for path in sorted(folder.iterdir())
    }


def files_of(model: Any, processor: Any) -> dict[str, Any]:
    """The configs' and the tokenizer's files, as nested dicts of bytes."""
    with tempfile.TemporaryDirectory() as folder:
        if getattr(model, "peft_config", None):
            _write_adapter_configs(model, folder)
        elif isinstance(model, transformers.PreTrainedModel):
            _write_config(model, folder)
        if processor is not None:
            processor.save_pretrained(folder)
        return _contents(Path(folder))


class Adapters:
    """Under PEFT a checkpoint leaves the frozen model out, as the Trainer's own does."""

    def __init__(self, wrapped: Any, model: Any) -> None:
        self.frozen: set[str] = set()
        # By folder, and by name in PEFT's file: the name in the model, or None if it is computed.
        self.names: dict[str, dict[str, str | None]] = {}
        if not getattr(model, "peft_config", None):
            return
        import peft

        state = {plain_name(wrapped, key): one for key, one in state_dict_of(wrapped).items()}
        # With these PEFT neither gathers shards nor copies anything.
        marks = {
            name: torch.empty(getattr(one, "shape", ()), device="meta")
            for name, one in state.items()
        }
        names = {id(mark): name for name, mark in marks.items()}
        prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
        for adapter in model.peft_config:
            chosen = peft.get_peft_model_state_dict(model, dict(marks), adapter)
            self.names[_folder_of(adapter)] = {
                prefix + key: names.get(id(one)) for key, one in chosen.items()
            }
        stored = {name for some in self.names.values() for name in some.values()}
        stored.update(plain_name(wrapped, name) for name, _ in wrapped.named_buffers())
        self.frozen = {
            name
            for name, one in state.items()
            if name not in stored and not (is_weight(one) and getattr(one, "requires_grad", True))
        }

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: one for name, one in state.items() if name not in self.frozen}
