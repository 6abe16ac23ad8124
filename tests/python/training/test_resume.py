"""A resume gives the state that was asked for, or says that it cannot."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from transformers import LlamaConfig, LlamaForCausalLM

import ckptd
import ckptd._state.casts
from ckptd.torch import Checkpointer
from support import assert_same, ckpt, needs_gpu, on_ranks


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def save(url, **parts):
    with Checkpointer(url, **parts) as saver:
        assert saver.resume() == 0
        saver.save(1)


def resume(url, init=None, strict=True, **parts):
    with Checkpointer(url, **parts) as saver:
        return saver.resume(init=init, strict=strict), saver.report


def assert_refused(url, match, model, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ckptd.Mismatch, match=match):
        resume(url, model=model, **options)
    assert_same(model.state_dict(), before)


def test_a_resume_that_loads_no_weight_is_refused(url):
    saved = nn.ModuleDict({"old": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2, affine=False)})
    save(url, model=saved, extra={"epoch": 1})
    renamed = nn.ModuleDict({"new": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2, affine=False)})
    match = 'none of the weights: it lacks "model/new.weight".* has "model/old.weight"'
    assert_refused(url, match, renamed, extra={"epoch": 0}, strict=False)
    assert_refused(url + "-fork", match, renamed, init=url, strict=False)
    with pytest.raises(ckptd.Mismatch, match="none of extra"):
        resume(url, extra={"epochs": 0}, strict=False)
    with ckptd.open(url) as run:
        with pytest.raises(ckptd.Mismatch, match="nothing would be restored"):
            run.restore(saved.state_dict(), strict=False)
        with pytest.raises(ckptd.Mismatch, match="no tensor would be restored"):
            run.restore({"model": {"w": torch.ones(2)}, "extra": {"epoch": 0}}, strict=False)


def test_every_resume_logs_one_line(url, caplog):
    save(url, model=net(0), extra={"old": 1})
    resume(url, model=net(1), extra={"old": 0})
    resume(url, model=net(1), extra={"new": 0}, strict=False)
    resume(url + "-fork", url, model=net(1), extra={"old": 0})
    with ckptd.open(url + "-plain") as run:
        run.save({"model": net(0).state_dict()}, 5)
    resume(url + "-plain", model=net(1))
    assert [line for name, _, line in caplog.record_tuples if name == "ckptd"] == [
        f"{url}: new run",
        f"{url}: resumed step 1",
        f'{url}: resumed step 1; left alone: "extra/new"; not read: "extra/old"',
        f"{url}-fork: new run, resumed step 1 from {url}@1",
        f'{url}-plain: resumed step 5; left alone: "rng"',
    ]


def test_the_line_shows_if_logging_is_not_set_up(url, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        resume(url, model=net(0))
    assert capsys.readouterr() == ("", f"ckptd: {url}: new run\n")


def lines_on_a_rank(url):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ckptd").addHandler(handler)
    resume(url, model=net(1), extra={"data": ckptd.PerRank(0, on_resize="keep")})
    return lines


def test_ranks_log_one_line_between_them(url):
    save(url, model=net(0), extra={"data": ckptd.PerRank(7, on_resize="keep")})
    line = f'{url}: resumed step 1; left alone: "extra/data", "rng"'
    assert on_ranks(2, lines_on_a_rank, url) == [[line], []]


def grouped(model, layout):
    """For each optimizer, for each group, its parameters' numbers. A group's rate is its length."""
    parameters = list(model.parameters())
    return [
        SGD([{"params": [parameters[int(at)] for at in one], "lr": len(one)} for one in groups])
        for groups in map(str.split, layout.split("|"))
    ]


@pytest.mark.parametrize(
    ("saved", "resumed", "match"),
    [
        ("0123", "01 23", "were in one group, and are now in two"),
        ("0123", "0|123", "were in one group, and are now in two"),
        ("01 23", "0123", "were in two groups, and are now in one"),
        ("0|123", "0123", "were in two groups, and are now in one"),
        ("01 23", "02 13", "were in two groups, and are now in one"),
        ("01 23", "23 01", "have changed places"),
        ("0123", "012", 'the state lacks "optimizer/param_groups/1.bias"'),
        ("012", "0123", 'the checkpoint lacks "optimizer/param_groups/1.bias"'),
    ],
)
def test_regrouped_parameters_are_a_mismatch(url, saved, resumed, match):
    model, other = net(0), net(1)
    save(url, model=model, optimizer=grouped(model, saved))
    assert_refused(url, match, other, optimizer=grouped(other, resumed))


@pytest.mark.parametrize(("saved", "resumed"), [("02 13", "0 1|2 3"), ("0 1|2 3", "02 13")])
def test_a_pipeline_may_be_cut_anew(url, saved, resumed):
    model, other = net(0), net(1)
    before, after = grouped(model, saved), grouped(other, resumed)
    save(url, model=model, optimizer=before)
    resume(url, model=other, optimizer=after)
    wanted = before[0].param_groups[0] | {"params": 0}
    assert all(group | {"params": 0} == wanted for one in after for group in one.param_groups)


def test_another_optimizer_with_the_same_settings_is_a_mismatch(url):
    model, other = net(0), net(1)
    save(url, model=model, optimizer=Adam(model.parameters(), weight_decay=0.1))
    assert_refused(url, "by Adam, and is now by AdamW", other, optimizer=AdamW(other.parameters()))


def schedulers(optimizer):
    def step_lr():
        return lr_scheduler.StepLR(optimizer, 2)

    return {
        "step": step_lr(),
        "exponential": lr_scheduler.ExponentialLR(optimizer, 0.5),
        "cosine": lr_scheduler.CosineAnnealingLR(optimizer, 9),
        "restarts": lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
        "cyclic": lr_scheduler.CyclicLR(optimizer, 0.1, 1),
        "lambda": lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        "sequential": lr_scheduler.SequentialLR(optimizer, [step_lr(), step_lr()], [2]),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer),
    }


def test_used_schedulers_fit_new_ones_of_their_class_only(url):
    optimizer = SGD(net(0).parameters())
    used, new = schedulers(optimizer), schedulers(SGD(net(0).parameters()))
    for _ in range(3):
        optimizer.step()
        for name, scheduler in used.items():
            scheduler.step(*[1.0] * (name == "plateau"))
    save(url, model=net(0), extra=used)
    match = 'the checkpoint lacks "extra/step/T_max"'
    assert_refused(url, match, net(1), extra=new | {"step": new["cosine"]})
    match = 'the state lacks "extra/step/step_size"'
    assert_refused(url, match, net(1), extra=new | {"step": new["exponential"]})
    resume(url, model=net(1), extra=new)
    assert all(new[name].state_dict() == used[name].state_dict() for name in used)


def test_the_schedulers_within_a_scheduler_are_compared_too(url):
    def warmup_and(decay):
        optimizer = SGD(net(0).parameters())
        parts = [lr_scheduler.LinearLR(optimizer), decay(optimizer, 1)]
        return {"lr": lr_scheduler.SequentialLR(optimizer, parts, [5])}

    save(url, model=net(0), extra=warmup_and(lr_scheduler.CosineAnnealingLR))
    match = 'lacks "extra/lr/_schedulers/1/gamma"'
    assert_refused(url, match, net(1), extra=warmup_and(lr_scheduler.ExponentialLR))
    assert resume(url, model=net(1), extra=warmup_and(lr_scheduler.CosineAnnealingLR))[0] == 1


def test_an_optimizer_of_another_class_is_refused_unless_it_wraps_or_extends_the_saved_one(url):
    class Lion(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 1e-4, "betas": (0.9, 0.99)})

    class Logging(AdamW):
        pass

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner = AdamW(parameters)
            super().__init__(self.inner.param_groups, self.inner.defaults)

    model = net(0)
    save(url, model=model, optimizer=Wrapper(model.parameters()))
    assert_refused(url, "by AdamW, and is now by Lion", model, optimizer=Lion(model.parameters()))
    for kind in (AdamW, Logging, Wrapper):
        assert resume(url, model=model, optimizer=kind(model.parameters()))[0] == 1


def test_a_relaxed_restore_needs_a_tensor_of_each_part_that_both_sides_have(url):
    with ckptd.open(url) as run:
        run.save({"model": {"module.w": torch.ones(2)}, "rng": torch.ones(2)}, 1)
        with pytest.raises(ckptd.Mismatch, match='no tensor would be restored in "model"'):
            run.restore({"model": {"w": torch.zeros(2)}, "rng": torch.zeros(2)}, strict=False)
        report = run.restore({"ema": {"w": torch.zeros(2)}, "rng": torch.zeros(2)}, strict=False)
        assert report.missing == ["ema/w"]


class Growing(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


class Fixed(Growing):
    def load_state_dict(self, state):
        self["mean"].copy_(state["mean"])


def test_an_object_may_grow_and_must_not_drop_what_it_is_given(url):
    saved = Growing(mean=torch.ones(1), count=3)
    save(url, extra={"stats": saved})
    grown = Growing(mean=torch.zeros(0))
    resume(url, extra={"stats": grown})
    assert_same(grown, saved)
    with pytest.raises(ckptd.Mismatch, match='did not take "extra/stats/count"'):
        resume(url, extra={"stats": Fixed(mean=torch.zeros(1))})
    _, report = resume(url, extra={"stats": Fixed(mean=torch.zeros(5), count=0)}, strict=False)
    assert report.unread == ["extra/stats/mean"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_object_is_given_a_pickles_value_if_that_is_safe_to_open(url):
    state = {"model": net(0).state_dict(), "extra": {"stats": {"count": 3}}}
    dcp.save(state, storage_writer=ckptd.dcp.Writer(url, 1))
    resume(url, model=net(1), extra={"stats": (stats := Growing(count=0))})
    assert stats == {"count": 3}
    dcp.save(
        state | {"extra": {"stats": {"count": print}}}, storage_writer=ckptd.dcp.Writer(url, 2)
    )
    model = net(1)
    with pytest.raises(ckptd.Error, match='"extra/stats/count" is a pickle'):
        resume(url, model=model, extra={"stats": stats})
    assert_same(model.state_dict(), net(1).state_dict())


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 33}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **layers, tie_word_embeddings=True))


@pytest.fixture(scope="module")
def pushed(shared_server, tmp_path_factory):
    """In bfloat16, in several files, and with the tied weight under one name."""
    folder = tmp_path_factory.mktemp("llama")
    llama(0).bfloat16().save_pretrained(folder, max_shard_size="1KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    ckpt("push", folder, f"{shared_server.url}/pushed@7")
    return f"{shared_server.url}/pushed"


def fine_tune(url, init, mode, dtype, device="cpu"):
    model = bare = llama(1).to(device, dtype)
    if mode == "compiled":
        model = torch.compile(model)
    elif mode == "ddp":
        model = DistributedDataParallel(model)
    elif mode == "fsdp2":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = AdamW(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer, extra={"epoch": 0}) as saver:
        assert saver.resume(init=init) == 0
        assert (saver.report.missing, saver.report.unread) == ([], [])
        weights = {
            name: (one.full_tensor() if isinstance(one, DTensor) else one).clone()
            for name, one in bare.state_dict().items()
        }
        saver.save(1)
        assert saver.resume(init=init) == 1
    return weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("mode", "dtype"), [("bare", torch.bfloat16), ("compiled", torch.float32)])
def test_a_run_starts_from_a_pushed_model(url, pushed, mode, dtype, device, caplog, monkeypatch):
    monkeypatch.setattr(ckptd._state.casts, "_BATCH_BYTES", 600)
    weights = fine_tune(url, pushed, mode, dtype, device)
    assert_same(weights, dict(llama(0).bfloat16().to(dtype).state_dict()))
    left_alone = 'left alone: "optimizer", "extra/epoch", "rng"'
    assert f"{url}: new run, with the weights of {pushed}@7; {left_alone}" in caplog.messages


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_ranks_start_from_a_pushed_model(url, pushed, mode):
    for weights in on_ranks(2, fine_tune, url, pushed, mode, torch.float32):
        assert_same(weights, dict(llama(0).bfloat16().float().state_dict()))


def push(url, weights):
    save_file(weights, "model.safetensors")
    ckpt("push", "model.safetensors", url)
    return url


def test_a_pushed_model_may_have_been_wrapped(url):
    wrapped = {f"module._orig_mod.{name}": one for name, one in net(0).state_dict().items()}
    model = net(1)
    resume(url, push(url + "-base", wrapped), model=model)
    assert_same(model.state_dict(), net(0).state_dict())


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"2.weight": torch.ones(2)}, 'the state lacks "2.weight"'),
        ({"1.bias": None}, 'the checkpoint lacks "1.bias"'),
        ({"1.bias": torch.ones(1).half()}, r"float16 \[1\] in the checkpoint"),
        ({"1.bias": torch.ones(2).to(torch.float8_e4m3fn)}, "float8_e4m3fn"),
        ({"1.bias": torch.ones(2, dtype=torch.int8)}, "int8"),
    ],
)
def test_a_pushed_model_must_fit(url, change, match):
    weights = {name: one for name, one in (net(0).state_dict() | change).items() if one is not None}
    assert_refused(url, match, net(1), init=push(url + "-base", weights))


def test_a_pushed_model_is_never_quietly_other_than_it_was(url, pushed):
    assert_refused(url, "has none of the weights", net(1), init=pushed, strict=False)
    assert_refused(pushed, "give a pushed model as weights=", llama(1), strict=False)
    base = push(url + "-base", {"0.weight": torch.full((2, 2), 1e6), "1.weight": torch.ones(2, 2)})
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).half()
    with pytest.raises(ckptd.Mismatch, match=r'"0.weight" has values that are too large'):
        resume(url, base, model=model)
    model[1].weight = model[0].weight
    assert_refused(url, "share their memory", model.double(), init=base)
