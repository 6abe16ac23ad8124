"""TorchTitan's own Trainer, Llama and data loader, made to run on the CPU.

Only the attention kernel, the tokenizer and the GPU's statistics are stand-ins.
"""

import dataclasses
import json
import os
import signal
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

# Before the modules that copy these two are imported.
utils.device_type, utils.device_module = "cpu", mock.Mock(wraps=torch.cpu)
utils.device_module.configure_mock(
    get_device_name=lambda _=None: "CPU",
    get_device_properties=lambda _: mock.Mock(total_memory=1 << 40),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)
utils.get_local_device = lambda: torch.device("cpu")

# ruff: noqa: E402
from torchtitan import trainer as titan_trainer
from torchtitan.components import data
from torchtitan.components.checkpointer import CheckpointManager as OwnManager
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import Function, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import attention
from torchtitan.models.llama3 import build_model_config

import ckptd
import ckptd.torchtitan


def causal_attention(q, k, v, *_, scale, **__):
    heads = (one.transpose(0, 1).float() for one in (q, k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
    return mixed.transpose(0, 1).to(q.dtype)


attention._varlen_attn = causal_attention
# Gloo cannot scale while it reduces.
FSDPModule.set_gradient_divide_factor = lambda *_: None
torch.compiler.set_stance("force_eager")
titan_trainer.time = mock.Mock(wraps=titan_trainer.time, sleep=lambda _: None)
titan_trainer.dist_utils.set_pg_timeouts = lambda **_: None


class Bytes(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode()

    def get_vocab_size(self):
        return 256


def whole(state):
    return {
        name: (one.full_tensor() if hasattr(one, "full_tensor") else one).clone()
        for name, one in state.items()
        if torch.is_tensor(one)
    }


def make_config(steps, seed, ema, degrees):
    texts = Path(f"texts-{dist.get_rank()}.jsonl")
    texts.write_text("".join(json.dumps({"text": f"{at**7} times"}) + "\n" for at in range(300)))
    parallelism = ParallelismConfig(**degrees)
    model = build_model_config("debugmodel", seq_len=16, parallelism=parallelism)
    model.layers = model.layers[:2]
    source = IndexedJsonlSource.Config(patterns=(str(texts),))
    dataset = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    config = titan_trainer.Trainer.Config(
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        tokenizer=Bytes.Config(),
        dataloader=data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=dataset)
        ),
        training=TrainingConfig(
            steps=steps,
            max_context_length=16,
            num_tokens_per_microbatch_per_dp_rank=16,
            num_tokens_per_train_step=96,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        parallelism=parallelism,
        activation_remat=None,
    )
    config.debug.seed = seed
    config.optim.optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
    config.optim.lr_scheduler = LRSchedulersContainer.Config(warmup_steps=3, total_steps=10)
    config.optim.ema = EMA.Config(decays=[0.5]) if ema else None
    return config


def train(url, steps=6, stop=None, kill=None, seed=0, ema=False, degrees=(), keep=None, **saving):
    """Returns the state at the start and at the end. With no URL it saves as TorchTitan does.

    Args:
        stop: the step after which the trainer is closed.
        kill: the step after which the process is killed, once the last save is durable.
        keep: a step that is exempt from purging.
    """
    os.environ.update(LOCAL_RANK="0")
    config = make_config(steps, seed, ema, dict(degrees))
    saving = {"interval": 2, "purge_exempt": Function.Config(fn=lambda at: at == keep)} | saving
    manager = ckptd.torchtitan.CheckpointManager
    config.checkpointer = manager.Config(url=url, **saving) if url else OwnManager.Config(**saving)
    trainer = config.build()
    engine, seen = trainer.engine, []

    def state():
        parts = engine.checkpointer.states
        tensors = {key: whole(parts[key].state_dict()) for key in parts if key != "dataloader"}
        return tensors | engine.state_dict() | {"lr": engine.optim.lr_schedulers.get_metrics()}

    def go_on():
        step = engine.num_completed_steps
        seen.extend([] if seen else [state()])
        if step == kill:
            with ckptd.open(url, group=None) as run:
                next(run.follow(step - step % 2 - 1, timeout=60))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return step < (steps if stop is None else stop)

    trainer.should_continue_training = go_on
    try:
        if steps == 0:
            engine.save_checkpoint(last_step=True)
        trainer.train()
        return seen[0], state(), next(iter(trainer.dataloader)).labels
    finally:
        trainer.close()
