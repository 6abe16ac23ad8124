"""python -m ckptd import and export."""

import argparse
import collections
import dataclasses
import json
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptd
from ckptd.__main__ import main
from ckptd._files import pretrained
from ckptd.torch import Checkpointer
from models import llama
from support import CKPT, assert_same, call, ckpt, on_ranks, steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TOKENS = torch.arange(16).view(2, 8)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def fails(capsys, status, cause, *arguments):
    before = sorted(Path().rglob("*"))
    assert main(list(map(str, arguments))) == status
    assert cause in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


class Job:
    def __init__(self, seed=0, sharded=False):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4))
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        first, *rest = self.model.parameters()
        groups = [{"params": rest, "lr": 0.1}, {"params": [first]}]
        self.optimizer = torch.optim.AdamW(groups, 0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])

    def train(self):
        for _ in range(2):
            self.model(torch.arange(12.0).view(3, 4).sin()).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return dict(self.model.state_dict())

    def checkpointer(self, url, **extra):
        extra["scheduler"] = self.scheduler
        return Checkpointer(url, model=self.model, optimizer=self.optimizer, extra=extra)

    def state(self):
        return {name: one.state_dict() for name, one in vars(self).items()}


def saved_job(url, sharded=False):
    job = Job(sharded=sharded)
    job.train()
    with job.checkpointer(url) as checkpointer:
        checkpointer.save(2)
    return None if sharded else job


def test_plain_pytorch_resumes_an_export(url):
    job = saved_job(url)
    numbers = torch.rand(2), random.random(), np.random.rand()
    run("export", url, "new/job.pt")
    state, other = torch.load("new/job.pt", weights_only=True), Job(1)
    for name, one in vars(other).items():
        one.load_state_dict(state[name])
    torch.set_rng_state(state["rng"]["cpu"])
    random.setstate(state["rng"]["python"])
    np.random.set_state(state["rng"]["numpy"])
    assert_same((torch.rand(2), random.random(), np.random.rand()), numbers)
    assert state["step"] == 2
    assert_same(other.train(), job.train())


def test_stock_dcp_resumes_an_export(url):
    job, other = saved_job(url), Job(1)
    run("export", url, "out", "--format", "dcp")
    model, optimizer = get_state_dict(other.model, other.optimizer)
    dcp.load(
        {"model": model, "optimizer": optimizer, "scheduler": other.scheduler}, checkpoint_id="out"
    )
    set_state_dict(other.model, other.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    assert_same(other.train(), job.train())


def assert_resumes(url, step, job):
    other = Job(1)
    with other.checkpointer(url) as checkpointer:
        assert checkpointer.resume() == step
    assert_same(other.train(), job.train())


@pytest.mark.parametrize("form", ["torch", "dcp"])
def test_an_export_can_be_imported_and_resumed(url, form):
    job = saved_job(url)
    run("export", url, "out", "--format", form)
    run("import", "out", f"{url}/copy")
    assert_resumes(f"{url}/copy", 2, job)


def test_a_checkpointer_resumes_an_imported_file(url):
    job = Job()
    job.train()
    torch.save(job.state(), "job.pth")
    for place in (url, f"{url}@7", url):
        run("import", "job.pth", place)
    assert steps(url) == [0, 7, 8]
    assert_resumes(url, 8, job)


def save_with_dcp(folder):
    job = Job(sharded=True)
    job.train()
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save(
        {"model": model, "optimizer": optimizer, "scheduler": job.scheduler}, checkpoint_id=folder
    )


@pytest.mark.full
def test_shards_are_joined_on_the_way_in_and_out(url):
    on_ranks(2, save_with_dcp, Path("in").absolute())
    run("import", "in", f"{url}/in@2")
    on_ranks(2, saved_job, url, True)
    run("export", url, "out.pt")
    run("import", "out.pt", f"{url}/out")
    for place in ("in", "out"):
        job = Job()
        job.train()
        assert_resumes(f"{url}/{place}", 2, job)


def test_several_optimizers_come_as_a_list_with_their_empty_groups(url):
    def make():
        model = nn.Linear(2, 2)
        groups = [{"params": []}, {"params": [model.weight]}, {"params": []}]
        return model, [torch.optim.Adam(groups), torch.optim.SGD([model.bias], momentum=0.5)]

    model, optimizers = make()
    model(torch.ones(2)).sum().backward()
    for one in optimizers:
        one.step()
    with Checkpointer(url, model=model, optimizer=optimizers) as checkpointer:
        checkpointer.save(1)
    run("export", url, "out.pt")
    for got, wanted in zip(torch.load("out.pt")["optimizer"], optimizers, strict=True):
        assert got["param_groups"] == wanted.state_dict()["param_groups"]
        torch.testing.assert_close(got["state"], wanted.state_dict()["state"])


@dataclasses.dataclass
class Settings:
    width: int


def test_other_values_become_plain_and_need_no_class(url, capsys, monkeypatch):
    state = {
        "settings": Settings(3),
        "window": collections.deque([torch.ones(1)], 4),
        "arguments": argparse.Namespace(out=Path("/a"), best=np.float32(2)),
        "array": np.arange(2),
        "small": [torch.bfloat16, b"", frozenset([1]), 2**70, torch.empty(0, 3)],
    }
    with ckptd.open(url) as handle:
        handle.save(state, 1)
    monkeypatch.delattr(sys.modules[__name__], "Settings")
    run("export", url, "out.pt")
    assert "Settings" in capsys.readouterr().out
    wanted = {
        "settings": {"width": 3},
        "window": [torch.ones(1)],
        "arguments": {"out": "/a", "best": 2.0},
        "array": torch.arange(2),
        "small": [torch.bfloat16, bytearray(), {1}, 2**70, torch.empty(0, 3)],
    }
    assert_same(torch.load("out.pt", weights_only=True), wanted)


def store_model(way, model, url):
    state = model.state_dict()
    if way == "pushed":
        ckpt("push", "original", url)
    elif way == "held":
        with Checkpointer(url, model=nn.ModuleDict({"net": model, "head": nn.Linear(1, 1)})) as one:
            one.save(1)
    elif way == "dcp":
        dcp.save({"model": state}, checkpoint_id="in")
    elif way == "bin":
        torch.save({f"module.{name}": one for name, one in state.items()}, "in")
    else:
        os.mkdir("in")
        places = {name: f"part{at % 2}.bin" for at, name in enumerate(state)}
        Path("in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for file in set(places.values()):
            torch.save({name: state[name] for name in state if places[name] == file}, f"in/{file}")
    if os.path.exists("in"):
        run("import", "in", url)


@pytest.mark.parametrize("way", ["pushed", "held", "dcp", "bin", "shards"])
def test_a_model_comes_out_with_the_same_logits_and_tied_weights_once(url, way, monkeypatch):
    model = llama().eval()
    model.save_pretrained("original")
    store_model(way, model, url)
    monkeypatch.setattr(pretrained, "_LARGEST_FILE", 4000 if way == "dcp" else 10**9)
    run("export", url, "out", "--format", "hf", *["--config", "original"] * (way != "pushed"))
    files = list(Path("out").glob("*.safetensors"))
    assert (len(files) > 1) == (way == "dcp")
    names = [name for file in files for name in load_file(file)]
    assert sorted(names) == sorted(load_file("original/model.safetensors"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert_same(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_model_with_another_head_than_its_configs_is_found_too(url, capsys):
    llama(tie_word_embeddings=False).save_pretrained("original")
    kind = transformers.LlamaForSequenceClassification
    model = kind.from_pretrained("original")
    with Checkpointer(url, model=nn.ModuleDict({"model": model})) as checkpointer:
        checkpointer.save(1)
    run("export", url, "out", "--format", "hf", "--config", "original")
    assert '"lm_head.weight"' in capsys.readouterr().out
    assert_same(kind.from_pretrained("out")(TOKENS[:1]).logits, model(TOKENS[:1]).logits)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_an_import_runs_no_code_and_names_what_is_wrong(url, capsys):
    torch.save({"w": Trap()}, "trap.pt")
    dcp.save({"w": Trap()}, checkpoint_id="value")
    for name in ("metadata", "lacking", "cut"):
        dcp.save({"w": torch.ones(99)}, checkpoint_id=name)
    Path("metadata/.metadata").write_bytes(pickle.dumps(Trap()))
    Path("lacking/__0_0.distcp").unlink()
    os.truncate("cut/__0_0.distcp", 300)
    torch.save([1], "list.pt")
    Path("cut.pt").write_bytes(Path("list.pt").read_bytes()[:200])
    torch.save({"w": torch.ones(1)}, "old.bin", _use_new_zipfile_serialization=False)
    os.mkdir("empty")
    for path, cause in {
        "trap.pt": "mkdir, and opening that could run code",
        "metadata": "mkdir, and opening that could run code",
        "value": '"w" is a pickle',
        "lacking": '"__0_0.distcp", which is missing',
        "cut": 'cannot read "cut"',
        "list.pt": "holds no dict",
        "cut.pt": "not a whole file",
        "old.bin": "before 1.6",
        "empty": "has neither",
        "gone.pt": "No such file",
        "m.safetensors": "ckpt push",
        "m-00001-of-00002.bin": "import its folder",
    }.items():
        fails(capsys, 1, cause, "import", path, url)
    assert ckptd.runs(url) == []


def test_an_export_replaces_nothing_and_leaves_nothing_when_it_fails(url, capsys):
    fails(capsys, 3, "no checkpoint", "export", url, "out")
    saved_job(url)
    llama().save_pretrained("other")
    fails(capsys, 1, "exists", "export", url, "other/config.json")
    fails(capsys, 1, "no empty folder", "export", url, "other", "--format", "dcp")
    fails(capsys, 1, "--config", "export", url, "out", "--format", "hf")
    fails(capsys, 1, "is of a Llama", "export", url, "out", "--format", "hf", "--config", "other")
    with ckptd.open(f"{url}/odd") as handle:
        handle.save({"model": {"w": torch.ones(1)}, "trainer": b"", "files": {"../a": b""}}, 1)
    fails(capsys, 1, "not safe", "export", f"{url}/odd", "out", "--format", "hf")


@pytest.mark.full
def test_push_points_to_the_command_that_works():
    torch.save({"w": torch.ones(1)}, "m.pt")
    assert "python -m ckptd import" in call(*CKPT, "push", "m.pt", "./run").stderr
    assert call(sys.executable, "-m", "ckptd", "import", "m.pt", "./run").returncode == 0
    assert steps("./run") == [0]


@pytest.mark.parametrize(("source", "path"), [("./a", "b/"), ("./a", "b.safetensors"), ("a", "b")])
def test_an_export_that_was_typed_wrongly_is_a_usage_error(source, path):
    with pytest.raises(SystemExit, match="2"):
        main(["export", source, path])
    assert "python -m ckptd export" in call(*CKPT, "export", source, path).stderr
