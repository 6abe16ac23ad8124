"""States that a plain tensor for each name does not describe, and moving them between layouts."""

import argparse
import collections
import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim import SGD, AdamW, lr_scheduler

import ckptd
from ckptd._leaves.shards import boxes_of_range
from ckptd.dcp import Reader, Writer
from ckptd.torch import Checkpointer
from jobs import OPTIMIZERS, Job, eight_bit
from support import assert_same, needs_gpu, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def step(model, optimizer, *shape):
    with torch.compiler.set_stance("force_eager"):
        model(torch.randn(shape or (8, 4))).float().square().mean().backward()
        optimizer.step()
    optimizer.zero_grad()


def save(url, **parts):
    with Checkpointer(url, **parts) as saver:
        saver.save(saver.resume() + 1)


def resume(url, **parts):
    with Checkpointer(url, **parts) as saver:
        return saver.resume()


def test_the_boxes_of_a_range_are_its_elements_in_order():
    for shape in [(), (5,), (2, 3), (2, 1, 3, 2)]:
        whole = torch.arange(math.prod(shape)).view(shape)
        for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
            found = []
            for size, offset in boxes_of_range(shape, start, stop):
                box = tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))
                found += whole[box].flatten().tolist()
            assert found == list(range(start, stop))


def strided(url):
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(70.0).view(14, 5)
    placements = {
        "rows": _StridedShard(0, split_factor=3),
        "columns": _StridedShard(1, split_factor=2),
    }
    state = {
        key: distribute_tensor(whole, mesh, [one], src_data_rank=None)
        for key, one in placements.items()
    }
    swapped = {
        "rows": torch.zeros_like(state["columns"]),
        "columns": torch.zeros_like(state["rows"]),
    }
    with ckptd.open(url) as run:
        run.save(state, 1)
        assert_same(run.load(), {"rows": whole, "columns": whole})
        run.restore(swapped)
    assert_same(swapped["rows"].to_local(), state["columns"].to_local())
    assert_same(swapped["columns"].to_local(), state["rows"].to_local())


def test_strided_shards(url):
    on_ranks(2, strided, url)


def convolution(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Conv2d(5, 3, 2))


def under_fsdp1(url, original, seed):
    bf16 = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
    model = FullyShardedDataParallel(
        convolution(seed).to(memory_format=torch.channels_last),
        device_id=torch.device("cpu"),
        use_orig_params=original,
        mixed_precision=bf16 if seed == 2 else None,
    )
    optimizer = AdamW(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer) as saver:
        saver.save(saver.resume() + 1)


@pytest.mark.parametrize("original", [False, True])
def test_a_job_moves_into_fsdp1_and_out_of_it(url, original):
    model, other = convolution(0), convolution(3)
    optimizer, others = AdamW(model.parameters()), AdamW(other.parameters())
    step(model, optimizer, 2, 3, 5, 5)
    save(url, model=model, optimizer=optimizer)
    on_ranks(3, under_fsdp1, url, original, 1)
    assert resume(url, model=other, optimizer=others) == 2
    assert_same(other.state_dict(), model.state_dict())
    assert_same(others.state_dict()["state"], optimizer.state_dict()["state"])


def under_zero(url):
    model = Job("ddp").model()
    optimizer = OPTIMIZERS["zero"](list(model.parameters()))
    save(url, model=model, optimizer=optimizer)
    return len(optimizer.optim.state), optimizer.param_groups[0]["lr"]


def test_a_job_moves_into_zero_and_each_rank_takes_only_its_share(url):
    model = Job().model()
    optimizer = AdamW(model.parameters(), lr=0.5)
    step(model, optimizer, 8, 5)
    save(url, model=model, optimizer=optimizer)
    (first, rate), (second, _) = on_ranks(2, under_zero, url)
    assert (first + second, rate) == (6, 0.5)
    others = AdamW(model.parameters())
    assert resume(url, model=model, optimizer=others) == 2
    assert_same(others.state_dict()["state"], optimizer.state_dict()["state"])


def with_own_buffers(url, saves):
    model, rank = net(0), dist.get_rank()
    model.register_buffer("queue", torch.full((rank + 1,), 7.0) if saves else torch.empty(0))
    model[1].running_mean += (rank + 1) * saves
    (save if saves else resume)(url, model=model)
    return model[1].running_mean[0].item(), model.queue.tolist()


def test_each_rank_keeps_its_buffers_and_a_resized_job_gets_those_of_rank_0(url):
    saved = on_ranks(2, with_own_buffers, url, True)
    assert on_ranks(2, with_own_buffers, url, False) == saved == [(1, [7]), (2, [7, 7])]
    assert on_ranks(1, with_own_buffers, url, False) == saved[:1]


def quantized(seed, device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = net(seed).to(device).eval()
    quantize_(model, Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_quantized_weights_come_back_by_every_route(url, device):
    model, x = quantized(0, device), torch.randn(3, 4, device=device)
    save(url, model=model)
    dcp.save({"model": model.state_dict()}, storage_writer=Writer(url + "-dcp", 1))
    resumed, loaded, by_dcp, from_dcp = (quantized(1, device) for _ in range(4))
    resume(url, model=resumed)
    loaded.load_state_dict(ckptd.open(url).load(select="model", device=device))
    dcp.load({"model": by_dcp.state_dict()}, storage_reader=Reader(url))
    resume(url + "-dcp", model=from_dcp)
    for other in (resumed, loaded, by_dcp, from_dcp):
        assert_same(other(x), model(x))
    with pytest.raises(ckptd.Mismatch, match="subclassed tensor in the checkpoint"):
        resume(url, model=net(0))


def eight_bit_shards(url):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(nn.Linear(128, 128), mesh=mesh)
    optimizer = eight_bit(list(model.parameters()))
    if dist.get_world_size() == 1:
        with pytest.raises(ckptd.Mismatch, match="resume with the same sharding"):
            resume(url, model=model, optimizer=optimizer)
        return
    step(model, optimizer, 2, 128)
    save(url, model=model, optimizer=optimizer)
    saved = optimizer.state[model.weight]["exp_avg"]
    dcp.save({"m": saved}, storage_writer=Writer(url + "-dcp", 1))
    state = {"m": optimizer._new_buffer(model.weight, True)}
    dcp.load(state, storage_reader=Reader(url + "-dcp"))
    assert state["m"].placements == (Shard(0),)
    assert_same(state["m"].to_local().dequantize(), saved.to_local().dequantize())


def test_8_bit_state_is_stored_by_shard(url):
    on_ranks(2, eight_bit_shards, url)
    on_ranks(1, eight_bit_shards, url)


def test_a_model_on_the_meta_device_is_told_what_no_state_dict_has(url, caplog):
    def make():
        model = net(0)
        model.register_buffer("table", torch.ones(2), persistent=False)
        return model

    save(url, model=make())
    with torch.device("meta"):
        model = make()
    weight = model[0].weight
    resume(url, model=model)
    assert_same(model.state_dict(), net(0).state_dict())
    assert model[0].weight is weight
    assert weight.requires_grad
    assert caplog.messages[-1].endswith('since no state dict has them: "model/table"')


def test_inference_mode_at_the_resume_or_before_it(url):
    save(url, model=net(0))
    cached, trained = net(1), net(1)
    with torch.inference_mode():
        made = net(1)
        cached[1].running_var = torch.ones(4)
        resume(url, model=trained)
    for model in (made, cached):
        resume(url, model=model)
        assert_same(model.state_dict(), net(0).state_dict())
    step(trained, SGD(trained.parameters()))


def parts(seed):
    model = net(seed)
    optimizer = AdamW(
        [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1:].parameters()}]
    )
    return model, optimizer, lr_scheduler.MultiStepLR(optimizer, [1, 3])


@pytest.mark.parametrize("form", ["by name", "in a Stateful", "numbered", "by run.save"])
def test_a_checkpointer_resumes_what_other_programs_saved(url, form):
    model, optimizer, scheduler = parts(0)
    step(model, optimizer)
    scheduler.step()
    pair = get_state_dict(model, optimizer)
    if form in ("numbered", "by run.save"):
        pair = nn.DataParallel(model).state_dict(), optimizer.state_dict()
    state = dict(zip(["model", "optim"], pair, strict=True))
    state = {"app": state} if form == "in a Stateful" else state
    state |= {"scheduler": scheduler.state_dict(), "epoch": 3}
    if form == "by run.save":
        ckptd.open(url).save(state, 5)
    else:
        dcp.save(state, storage_writer=Writer(url, 5))
    other, others, its = parts(1)
    extra = {"scheduler": its, "epoch": 0}
    with pytest.raises(ckptd.Mismatch, match="was trained by an optimizer, which lacks SGD's"):
        resume(
            url,
            model=other,
            optimizer=SGD([{"params": one["params"]} for one in others.param_groups]),
        )
    with Checkpointer(url, model=other, optimizer=others, extra=extra) as saver:
        saver.save(saver.resume() + 1)
    assert_same(other.state_dict(), model.state_dict())
    assert others.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert_same(others.state_dict()["state"], optimizer.state_dict()["state"])
    assert (its.state_dict(), extra["epoch"]) == (scheduler.state_dict(), 3)
    assert type(its.milestones) is collections.Counter


def test_extra_grows_and_a_forgotten_or_new_part_is_still_a_mismatch(url):
    alpha = nn.Parameter(torch.ones(1))
    extra = {"alpha": alpha, "stats": {"a": 0}, "last": None, "layers": [net(0)]}
    with Checkpointer(url, optimizer=SGD([alpha]), extra=extra) as saver:
        extra |= {"last": torch.ones(3), "best": 0.5}
        extra["stats"]["b"] = {"deep": torch.ones(2)}
        saver.save(1)
    alpha = nn.Parameter(torch.zeros(1))
    fresh = {"alpha": alpha, "stats": {"a": 1}, "last": None, "layers": [net(1)]}
    for change, match in [
        ({"stats": {"a": 1, "new": 2}}, 'the checkpoint lacks "extra/stats/new"'),
        ({"alpha": nn.Parameter(torch.zeros(2))}, r"float32 \[1\] in the checkpoint"),
    ]:
        with pytest.raises(ckptd.Mismatch, match=match):
            resume(url, extra=copy.deepcopy(fresh) | change)
    with pytest.raises(ckptd.Mismatch, match='the state lacks "extra/last"'):
        resume(
            url,
            optimizer=SGD([alpha]),
            extra={key: one for key, one in fresh.items() if key != "last"},
        )
    resume(url, optimizer=SGD([alpha]), extra=fresh)
    assert_same(fresh.pop("layers")[0].state_dict(), extra.pop("layers")[0].state_dict())
    assert_same(fresh, extra)
    assert fresh["alpha"] is alpha


class Failing:
    def __init__(self, method):
        self.method = method

    def state_dict(self):
        return {"value": 1 / (self.method != "state_dict")}

    def load_state_dict(self, state):
        raise KeyError("position")


@pytest.mark.parametrize(
    ("value", "match"),
    [
        (torch.utils.data.DataLoader([1]), "DataLoader, which ckptd cannot store; store your"),
        ({"hook": print}, '"extra/bad/hook" is a builtins'),
        ([SGD(net(0).parameters())], "is an optimizer; give it in optimizer="),
    ],
    ids=["loader", "function", "optimizer"],
)
def test_what_cannot_be_stored_fails_before_any_training(url, value, match):
    with pytest.raises(ckptd.InvalidArgument, match=match):
        Checkpointer(url, extra={"bad": value})


def test_a_failure_of_the_jobs_own_code_says_where(url):
    save(url, extra={"loader": Failing("load_state_dict")})
    with pytest.raises(ckptd.Mismatch, match='load_state_dict of "extra/loader" raised KeyError'):
        resume(url, extra={"loader": Failing("load_state_dict")})


def test_a_state_dict_may_work_only_after_the_first_step(url, caplog):
    class Average:
        mean = None

        def state_dict(self):
            return {"mean": self.mean.clone()}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    with Checkpointer(url, extra={"average": (average := Average())}) as saver:
        assert "the first save will fail unless it works by then" in caplog.text
        with pytest.raises(ckptd.InvalidArgument, match="raised AttributeError"):
            saver.save(1)
        average.mean = torch.ones(1)
        saver.save(1)
    resume(url, extra={"average": (average := Average())})
    assert average.mean == 1


def test_another_runs_absence_is_no_new_run(url):
    class Reading(Failing):
        def load_state_dict(self, state):
            ckptd.open(url + "-other").load()

    save(url, extra={"reader": Reading("")})
    with pytest.raises(ckptd.NotFound):
        resume(url, extra={"reader": Reading("")})


@pytest.mark.parametrize("moved_on", [False, True])
def test_parts_of_extra_that_begin_as_one_come_back_apart(url, moved_on):
    def make(model):
        return {"best": model.state_dict(), "logs": dict.fromkeys("xy", {})}  # noqa: RUF024

    model, other = net(0), net(1)
    extra, fresh = make(model), make(other)
    with Checkpointer(url, model=model, extra=extra) as saver:
        extra |= {"best": net(int(moved_on)).state_dict(), "logs": {"x": {"a": 1}, "y": {"a": 2}}}
        saver.save(1)
    resume(url, model=other, extra=fresh)
    step(other, SGD(other.parameters()))
    assert_same(fresh, extra)


Carry = collections.namedtuple("Carry", "hidden cell")


class Holder:
    def __init__(self):
        self.state = {"seen": collections.defaultdict(list), "scale": nn.Parameter(torch.ones(1))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_types_and_notes_outlast_several_resumes(url):
    def make():
        return {"carry": None, "holder": Holder(), "own": argparse.Namespace(n=ckptd.PerRank(0))}

    extra = make()
    with Checkpointer(url, extra=extra) as saver:
        extra |= {"carry": Carry(torch.ones(1), 2), "added": 3}
        extra["own"].n.value = 4
        saver.save(1)
    save(url, extra=extra)
    resume(url, extra=(extra := make()))
    assert (extra["carry"].cell, extra["added"], extra["own"].n.value) == (2, 3, 4)
    assert extra["holder"].state["seen"]["new"] == []
    assert isinstance(extra["holder"].state["scale"], nn.Parameter)


def test_a_recurrent_layer_on_the_meta_device(url):
    model, x = nn.LSTM(4, 4), torch.ones(2, 4)
    save(url, model=model)
    resume(url, model=(other := nn.LSTM(4, 4, device="meta")))
    assert_same(other(x), model(x))


def test_buffers_that_a_step_sets_or_casts_and_a_state_dict_of_adapters_alone(url):
    class Adapted(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
            self.register_buffer("mean", torch.tensor(0))
            self.register_buffer("last", None)

        def state_dict(self, **options):
            return {k: v for k, v in super().state_dict(**options).items() if k[0] != "0"}

    model, other = Adapted(), Adapted()
    with Checkpointer(url, model=model) as saver:
        saver.save(1)
        model.mean, model.last = torch.tensor(0.5), torch.ones(1)
        saver.save(2).wait()
        resume(url, model=other)
        assert_same(other.state_dict(), model.state_dict())
        saver.resume(1)
    assert (model.last, model.mean.dtype) == (None, torch.int64)
