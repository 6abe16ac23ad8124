"""Real training that is killed and resumed, beside training that is not."""

import collections
import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd
from ckptd.torch import Checkpointer
from support import assert_same, ckpt, full, needs_gpu, on_ranks, steps

VOCABULARY = 211


class Data:
    """Draws on its position, and on Python's and NumPy's generators."""

    def __init__(self):
        self.position = 0

    def batch(self, rank):
        self.position += 1
        tokens = np.random.default_rng([self.position, rank]).integers(0, VOCABULARY, (2, 16))
        return torch.from_numpy((tokens + random.randrange(9) + np.random.randint(9)) % VOCABULARY)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def whole(value):
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().cpu().clone()


def contents(model, optimizer):
    return {
        name.removeprefix("module."): {
            "weight": whole(parameter),
            **{key: whole(value) for key, value in sorted(optimizer.state[parameter].items())},
        }
        for name, parameter in model.named_parameters()
    }


def train(url, mode, last, device="cpu", kill_at=None, seed=0, options=()):
    torch.use_deterministic_algorithms(True)
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=16,
        n_embd=40,
        n_layer=2,
        n_head=2,
        attn_implementation="eager",
    )
    model = GPT2LMHeadModel(config).to(device).train()
    if mode == "ddp":
        model = DistributedDataParallel(model)
    elif mode == "fsdp2":
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in [*model.transformer.h, model]:
            fully_shard(module, mesh=mesh)
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(100 * seed + rank)
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, fused=device == "cuda")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20)
    data, losses = Data(), {}
    extra = {"scheduler": scheduler, "data": data}
    with Checkpointer(url, model=model, optimizer=optimizer, extra=extra, **dict(options)) as saver:
        for step in range(saver.resume() + 1, last + 1):
            tokens = data.batch(rank).to(device)
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses[step] = loss.item()
            if step == kill_at:
                saver.wait()
                if dist.is_initialized():
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 2 == 0:
                saver.save(step)
    return losses, contents(model, optimizer)


def check_resume(url, size, mode, device, options=(), **how):
    straight = on_ranks(size, train, url + "-straight", mode, 9, device, **how)
    assert on_ranks(size, train, url, mode, 9, device, 5, 0, options, **how) == [None] * size
    assert steps(url) == [2, 4]
    resumed = on_ranks(size, train, url, mode, 9, device, None, 1, options, **how)
    for (losses, state), (all_losses, wanted) in zip(resumed, straight, strict=True):
        assert losses == {step: all_losses[step] for step in range(5, 10)}
        assert_same(state, wanted)


@pytest.mark.parametrize(("size", "mode"), [(1, "alone"), (2, "ddp"), (2, "fsdp2")])
def test_resumed_training_is_bit_exact(url, size, mode):
    in_place = {"host_budget": 0} if mode == "ddp" else {}
    check_resume(url, size, mode, "cpu", in_place, backend=None if mode == "alone" else "gloo")


@needs_gpu
@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.parametrize(("mode", "budget"), [("alone", None), ("ddp", 0), ("fsdp2", None)])
def test_resumed_training_is_bit_exact_on_a_gpu(url, mode, budget, expandable):
    environment = {
        "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    options = {"gpu_budget": budget, "host_budget": budget}
    backend = None if mode == "alone" else "nccl"
    check_resume(url, 1, mode, "cuda", options, backend=backend, environment=environment)


@pytest.mark.parametrize(
    "resumers", [[(3, "fsdp2")], full([(2, "fsdp2"), (2, "ddp")])], ids=["three", "two"]
)
def test_saved_on_four_ranks_it_resumes_on_two_and_on_three(url, resumers):
    _, saved = on_ranks(4, train, url, "fsdp2", 4)[0]
    for size, mode in resumers:
        for _, state in on_ranks(size, train, url, mode, 4, "cpu", None, 1):
            assert_same(state, saved)
        for losses, _ in on_ranks(size, train, url, mode, 5, "cpu", None, 1):
            assert list(losses) == [5]
            assert losses[5] < 6


def tensor_parallel(url, shape, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 6))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if shape[0] > 1:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer) as saver:
        if saver.resume() == 0:
            model(torch.randn(3, 6)).square().sum().backward()
            optimizer.step()
            saver.save(1)
    return contents(model, optimizer)


@pytest.mark.full
def test_tensor_parallelism_under_fsdp2_reshards(url):
    saved = on_ranks(4, tensor_parallel, url, (2, 2), 0)[0]
    with ckptd.open(url) as run:
        assert_same(run.load(select="model"), {name: one["weight"] for name, one in saved.items()})
    for state in on_ranks(3, tensor_parallel, url, (1, 3), 1):
        assert_same(state, saved)


def with_buffers(url):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.BatchNorm1d(3), broadcast_buffers=False)
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer, host_budget=0) as saver:
        model(torch.randn(4, 3) + dist.get_rank())
        mean = model.module.running_mean.clone()
        saver.save(1)
        for _ in range(20):
            model(torch.randn(4, 3))
    return mean


def test_buffers_are_copied_at_the_call_from_the_lowest_rank(url):
    means = on_ranks(2, with_buffers, url)
    with ckptd.open(url) as run:
        assert torch.equal(run.load(select="model/running_mean"), means[0])


class Stage(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.module = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, dtype=torch.bfloat16)})


def pipeline(url, seed, wrap=lambda module: module):
    torch.manual_seed(seed)
    stages = [Stage("first"), Stage("last")]
    optimizers = [torch.optim.SGD(stage.parameters(), lr=seed + 1) for stage in stages]
    extra = {"best": seed, "generator": torch.Generator().manual_seed(seed), "ema": Stage("ema")}
    saver = Checkpointer(
        url, model=[wrap(stage) for stage in stages], optimizer=optimizers, extra=extra
    )
    return saver, stages, optimizers, extra


def test_lists_wrappers_extras_and_forks(url):
    saver, stages, optimizers, extra = pipeline(url, 0, torch.compile)
    with saver:
        assert saver.resume() == 0
        with pytest.raises(ckptd.NotFound):
            saver.resume(required=True)
        with pytest.raises(ckptd.NotFound):
            saver.resume(init=url + "-typo")
        master = optimizers[1].state[stages[1].module.last.bias]["master"] = torch.randn(2)
        saver.save(3)
        saver.save(4)
    names = {tensor["name"] for tensor in ckpt("show", url)["tensors"]}
    assert {"model/module.first.weight", "optimizer/state/module.last.bias/master"} < names

    saver, new_stages, new_optimizers, new_extra = pipeline(url + "-fork", 1)
    with saver:
        assert saver.resume(init=url + "@3\r\n") == 3
        saver.save(7)
        assert saver.resume(init=url + "@3") == 7
    for old, new in zip([*stages, extra["ema"]], [*new_stages, new_extra["ema"]], strict=True):
        assert_same(new.state_dict(), old.state_dict())
    assert_same(new_optimizers[1].state[new_stages[1].module.last.bias]["master"], master)
    assert new_optimizers[0].param_groups[0]["lr"] == 1
    assert new_extra["best"] == 0
    assert new_extra["generator"].initial_seed() == 0

    other = Stage("first")
    before = other.module.first.weight.clone()
    with Checkpointer(url, model=other) as saver:
        with pytest.raises(ckptd.Mismatch, match=r"the state lacks .model/module.last.weight"):
            saver.resume()
        assert torch.equal(other.module.first.weight, before)
        assert saver.resume(strict=False) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_step_waits_and_an_unguarded_change_fails_the_save(url, device):
    model = torch.nn.Embedding(1 << 16, 1 << 10, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.weight.grad = torch.ones_like(model.weight)
    before = model.weight.detach().clone()
    with Checkpointer(url, model=model, optimizer=optimizer, gpu_budget=0, host_budget=0) as saver:
        saver.save(1)
        optimizer.step()
        save = saver.save(2)
        while not save.done():
            model.weight.detach()[-1].add_(1)
        optimizer.step()  # The failure releases it, and waits for the next call.
        with pytest.raises(ckptd.Error, match='"model/weight" changed before it was captured'):
            saver.wait()
        assert saver.resume() == 1
    assert torch.equal(model.weight, before)


def crowded(url):
    model = torch.nn.Embedding(1 << 18, 1 << 10, device="cuda")
    with ckptd.open(url, keep_last=1) as run:
        assert run.async_save(model.state_dict(), 1).wait().bytes_copied_on_gpu == 1 << 30
        needed = torch.cuda.mem_get_info()[0] + (1 << 29)  # More than is free beside the copy.
        for step in (2, 3):
            torch.empty(needed, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
            if step == 3:
                torch.cuda.reset_peak_memory_stats()
            save = run.async_save(model.state_dict(), step)
        return save.wait().bytes_copied_on_gpu


@needs_gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_memory_that_a_step_needs_is_left_to_it(url, expandable):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    assert on_ranks(1, crowded, url, backend=None, environment=environment) == [0]


class Unusual(torch.optim.SGD):
    """Has state of its own, beside its parameters'."""

    def __init__(self, model, seed):
        super().__init__(model.parameters(), lr=torch.tensor(0.5 + seed))
        self.state["count"] = self.scale = seed
        self.state[model.weight]["factors"] = [torch.tensor(1.2345678 + seed)]

    def state_dict(self):
        return {**super().state_dict(), "scale": self.scale}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.scale = state["scale"]


def test_an_unusual_optimizer_and_extras_come_back_whole(url):
    point = collections.namedtuple("Point", "x y")
    model = torch.nn.Linear(2, 2).bfloat16()
    extra = {"seen": collections.defaultdict(int, {3: 7}), "at": point(1, 2)}
    with Checkpointer(url, model=model, optimizer=Unusual(model, 1), extra=extra) as saver:
        saver.save(1)

    optimizer, seen = Unusual(model, 2), collections.defaultdict(int)
    rate, extra = optimizer.param_groups[0]["lr"], {"seen": seen, "at": point(0, 0)}
    with Checkpointer(url, model=model, optimizer=optimizer, extra=extra) as saver:
        saver.resume()
    assert optimizer.state["count"] == optimizer.scale == 1
    assert_same(optimizer.state[model.weight]["factors"], [torch.tensor(1.2345678 + 1)])
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 1.5
    assert (seen, extra["at"].y) == ({3: 7}, 2)

    other = torch.nn.Linear(2, 2).bfloat16()
    before, adam = other.weight.clone(), torch.optim.AdamW(other.parameters())
    with Checkpointer(url, model=other, optimizer=adam, extra=extra) as saver:
        with pytest.raises(ckptd.Mismatch, match="trained by Unusual, which lacks AdamW's"):
            saver.resume()
        assert torch.equal(other.weight, before)
    with pytest.raises(ckptd.Error, match="a parameter that no model has"):
        Checkpointer(url + "-new", model=model, optimizer=adam)
