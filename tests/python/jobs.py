"""Training jobs that are put together from the kinds of things that real ones have."""

import argparse
import collections
import dataclasses
import io
import os
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from ckptd.torch import Checkpointer

WIDTH = 64


class Centering(nn.Module):
    """Its buffers are None and empty until the first step, and differ between ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", None)
        self.register_buffer("sums", torch.empty(0))

    def forward(self, x):
        if self.training:
            mean = x.detach().mean(0)
            self.center = mean if self.center is None else (self.center + mean) / 2
            self.sums = torch.cat([self.sums, mean.sum()[None]])
        return x if self.center is None else x - self.center + self.sums.mean() / 100


def quantization_aware():
    from torch.ao import quantization

    layer = nn.Sequential(quantization.QuantStub(), nn.Linear(WIDTH, WIDTH))
    layer.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(layer)


def float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(nn.Sequential(nn.Linear(WIDTH, WIDTH)), config=config)


def tied():
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    layers[1].weight = layers[0].weight
    return layers


LAYERS = {
    "norm": lambda: nn.BatchNorm1d(WIDTH),
    "dropout": nn.Dropout,
    "centering": Centering,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "qat": quantization_aware,
    "float8": float8,
    "tied": tied,
}


class Lookahead:
    """No Optimizer, and with a state dict of its own form."""

    def __init__(self, parameters):
        self.inner, self.slow = torch.optim.SGD(parameters, 0.01, 0.9), {}
        self.zero_grad = self.inner.zero_grad

    param_groups = property(lambda self: self.inner.param_groups)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for at, fast in enumerate(self.param_groups[0]["params"]):
            fast.copy_(self.slow.setdefault(at, fast.clone()).lerp_(fast, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.slow = state["slow"]


def accelerated(parameters):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(torch.optim.AdamW(parameters))


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.01)


def eight_bit(parameters):
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters, lr=0.01)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "lookahead": Lookahead,
    "accelerate": accelerated,
    "zero": zero,
    "8bit": eight_bit,
}
# For each way to run: the layers and the optimizers that PyTorch itself can train in that way.
WAYS = {
    "alone": (list(LAYERS), ["adamw", "lookahead", "accelerate", "8bit"]),
    "ddp": (["norm", "dropout", "tied"], ["adamw", "zero", "lookahead", "8bit"]),
    "ddp, own buffers": (["norm", "centering", "qat"], ["adamw", "zero"]),
    "fsdp2": (["norm", "dropout", "centering", "float8", "tied"], ["adamw", "8bit"]),
    "fsdp1": (["norm", "dropout", "centering", "tied"], ["adamw", "8bit"]),
    "fsdp1, original parameters": (["norm", "dropout", "centering", "tied"], ["adamw"]),
}


@dataclasses.dataclass
class Job:
    way: str = "alone"
    layers: tuple = ("norm",)
    optimizer: str = "adamw"
    condition: str = "new"  # Or "meta" at the resume, or "evaluated" then and at each save.
    device: str = "cpu"

    @classmethod
    def random(cls, seed):
        choose = random.Random(seed)
        way = list(WAYS)[seed % len(WAYS)]
        layers, optimizers = WAYS[way]
        job = cls(
            way, tuple(choose.sample(layers, choose.randint(2, 3))), choose.choice(optimizers)
        )
        can_be_meta = way in ("alone", "fsdp2") and not {"lazy", "qat"} & {*job.layers}
        job.condition = choose.choice(["new", "evaluated", *["meta"] * can_be_meta])
        return job

    def model(self, meta=False):
        with torch.device("meta" if meta else self.device):
            layers = [LAYERS[name]() for name in self.layers]
            model = nn.Sequential(nn.Linear(5, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), *layers)
        if self.way.startswith("ddp"):
            return DistributedDataParallel(model, broadcast_buffers=self.way == "ddp")
        if self.way == "fsdp2":
            mesh = init_device_mesh(self.device, (dist.get_world_size(),))
            fully_shard(model[1], mesh=mesh)
            fully_shard(model, mesh=mesh)
        if self.way.startswith("fsdp1"):
            return FullyShardedDataParallel(
                model,
                device_id=torch.device(self.device),
                auto_wrap_policy=ModuleWrapPolicy([nn.BatchNorm1d]),
                use_orig_params=self.way != "fsdp1",
            )
        return model


def extras(seed):
    return {
        "python": random.Random(seed),
        "data": [np.random.default_rng(seed), np.random.RandomState(seed)],
        "recent": collections.deque(maxlen=2),
        "arguments": argparse.Namespace(scale=1.0 + seed, out=Path("out"), dtype=torch.float32),
        "counts": {"pending": 1},
        "history": torch.empty(0),
        "log": io.BytesIO(),
    }


def batch(extra, step, rank):
    """It depends on everything in `extra`, and changes all of that."""
    first, second = extra["data"]
    x = torch.from_numpy(first.normal(size=(16, 5)) + second.normal() + rank)
    shift = extra["python"].random() + sum(extra["counts"].values()) + extra.get("total", 0)
    shift += sum(extra["recent"]) + extra["history"].sum() + extra["log"].tell()
    extra["recent"].append(torch.tensor(extra["python"].random()))
    extra["counts"].pop("pending", None)
    extra["counts"][f"source {step % 3}"] = extra["total"] = step / 9
    extra["history"] = torch.cat([extra["history"], torch.tensor([step / 7])])
    extra["log"].write(b".")
    extra["arguments"].scale *= 0.9
    return (x * extra["arguments"].scale + shift / 50).to(extra["arguments"].dtype)


def train(job, url, last, kill_at=None, seed=0):
    """Returns the losses by step. A seed other than 0 says that it is to resume."""
    warnings.simplefilter("ignore")
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed)
    model = job.model(meta=seed and job.condition == "meta")
    optimizer = OPTIMIZERS[job.optimizer](list(model.parameters()))
    torch.manual_seed(10 * seed + rank)

    def evaluate():
        if job.condition == "evaluated":
            with torch.no_grad():
                model.eval()(torch.ones(16, 5, device=job.device))
            model.train()

    evaluate()
    extra, losses = extras(seed), {}
    # Compiling for a CPU is slow, and torchao compiles a step of float8 weights only under FSDP2.
    compiles = job.device == "cuda" and job.way == "fsdp2"
    with (
        torch.compiler.set_stance("default" if compiles else "force_eager"),
        Checkpointer(url, model=model, optimizer=optimizer, extra=extra) as saver,
    ):
        for step in range(saver.resume() + 1, last + 1):
            loss = (model(batch(extra, step, rank).to(job.device)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = loss.item()
            evaluate()
            saver.save(step)
            if step == kill_at:  # Its save may be in flight.
                if dist.is_initialized():
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return losses
