"""ckptd as the storage of torch.distributed.checkpoint, beside PyTorch's own files."""

import multiprocessing
import os
from collections import OrderedDict
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import ckptd
from ckptd._adapters.dcp.writer import _staging_clients
from ckptd._run.options import comparable
from ckptd.dcp import Reader, Writer
from support import assert_same, needs_gpu, on_ranks, steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def make_state(seed, device="cpu", dim=0):
    torch.manual_seed(seed)
    model = {
        "a.weight": torch.randn(37, 50, device=device),
        "b/c": torch.randn(2, 9, device=device).bfloat16(),
        "strided": torch.randn(8, 6, device=device).t(),
    }
    if dist.is_initialized():
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        placements = [Shard(dim), Shard(1 - dim), Replicate()]
        model = {
            name: distribute_tensor(tensor, mesh, [placement])
            for (name, tensor), placement in zip(model.items(), placements, strict=True)
        }
    return {
        "model": model,
        "optimizer": {"state": {0: {"step": torch.tensor(seed)}}, "groups": [{"lr": seed / 7}]},
        "list": [torch.randn(3, dtype=torch.complex128), "text" * seed],
        "object": range(seed),
    }


def gathered(state):
    model = state["model"].items()
    return state | {
        "model": {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in model}
    }


def save_every_way(url, folder, device="cpu"):
    dcp.save(make_state(1, device), storage_writer=dcp.FileSystemWriter(folder))
    dcp.save(make_state(1, device), storage_writer=Writer(url, step=1))
    dcp.save(make_state(1, device), storage_writer=Writer(url, step=2), use_collectives=False)
    for step in (3, 4):
        state, writer = make_state(1, device), Writer(url, step=step)
        future = dcp.async_save(state, storage_writer=writer)
        for tensor in state["model"].values():
            tensor.zero_()
        state["list"].append(0)
        future.result()
    return writer.report


def load_both_ways(url, folder, device="cpu"):
    wanted = make_state(2, device, dim=1)
    dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder))
    assert wanted["object"] == range(1)
    for step in (1, 2, 3, None):
        state = make_state(3, device, dim=1)
        dcp.load(state, storage_reader=Reader(url, step, trust_pickles=True))
        assert_same(gathered(state), gathered(wanted))
    return True


def test_it_loads_what_the_file_writer_does_on_other_ranks(url, tmp_path):
    on_ranks(3, save_every_way, url, tmp_path)
    assert on_ranks(2, load_both_ways, url, tmp_path) == [True, True]
    assert load_both_ways(url, tmp_path)


@needs_gpu
def test_async_save_sees_gpu_memory(url, tmp_path):
    assert save_every_way(url, tmp_path, "cuda").bytes_copied_on_gpu == 37 * 50 * 4 + 36 + 192
    assert load_both_ways(url, tmp_path, "cuda")


def test_checkpoints_pass_between_dcp_and_the_run(url):
    state = make_state(1)
    dcp.save(state, storage_writer=Writer(url, step=1))
    with ckptd.open(url) as run:
        assert_same(run.load(select="model"), state["model"])
        assert run.load(select="object").startswith(b"PK")  # Never unpickled.
        run.save({"model": state["model"], "epoch": 3}, step=2)
    target = {"model": make_state(2)["model"], "epoch": 0}
    dcp.load(target, storage_reader=Reader(url))
    assert_same(target, {"model": state["model"], "epoch": 3})


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_pickle_runs_code_only_if_it_is_trusted(url, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    dcp.save({"w": torch.ones(2), "note": MakesFolder()}, storage_writer=Writer(url, 1))
    state = {"w": torch.zeros(2), "note": 0}
    with pytest.raises(dcp.CheckpointException, match=r'"note" is a pickle .* trust_pickles=True'):
        dcp.load(state, storage_reader=Reader(url))
    assert_same(state, {"w": torch.zeros(2), "note": 0})
    with pytest.raises(TypeError, match="trust_pickles must be a bool"):
        Reader(url, trust_pickles="false")
    dcp.load({"w": state["w"]}, storage_reader=Reader(url))
    assert state["w"].all()
    assert not os.path.exists("made")
    dcp.load(state, storage_reader=Reader(url, trust_pickles=True))
    assert os.path.isdir("made")


def test_plain_pickles_and_allowed_classes_need_no_trust(url):
    plain = {"betas": (0.9, OrderedDict(a=None)), "seen": {1, 2}, "dtype": torch.int8, "s": "é"}
    dcp.save(plain | {"share": Fraction(1, 3)}, storage_writer=Writer(url, 1))
    state = dict.fromkeys([*plain, "share"])
    with torch.serialization.safe_globals([Fraction]):
        dcp.load(state, storage_reader=Reader(url))
    assert_same(state, plain | {"share": Fraction(1, 3)})


class Renaming(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner({"new": state_dict}, storage_meta, is_coordinator)


class Failing(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans):
        raise ValueError("no global plan")


def test_failures_commit_nothing_and_keep_their_cause(url):
    with pytest.raises(ckptd.NotFound):
        Reader(url)
    state = {"w": torch.ones(2)}
    failed = dcp.async_save(
        state, storage_writer=Writer(url, 1, planner=Failing()), planner=Failing()
    )
    assert "no global plan" in str(failed.exception())
    with pytest.raises(ckptd.Error, match="cancelled"):
        _staging_clients[url, comparable({}), None]._last.result(30)
    with pytest.raises(dcp.CheckpointException, match="pass planner= to both"):
        dcp.async_save(state, storage_writer=Writer(url, step=1), planner=Renaming()).result()
    assert steps(url) == []
    writer = Writer(url, step=1, planner=Renaming())
    dcp.async_save(state, storage_writer=writer, planner=Renaming()).result()
    assert steps(url) == [1]


def test_a_load_casts_and_never_overflows_quietly(url):
    saved = {"w": torch.tensor([torch.finfo().min, 1e6]), "n": torch.arange(3)}
    dcp.save(saved, storage_writer=Writer(url, 1))
    state = {"w": torch.zeros(2).bfloat16(), "n": torch.zeros(3, dtype=torch.int16)}
    dcp.load(state, storage_reader=Reader(url))
    assert_same(state, {"w": saved["w"].bfloat16(), "n": saved["n"].short()})
    with pytest.raises(dcp.CheckpointException, match="too large for"):
        dcp.load({"w": torch.zeros(2).half()}, storage_reader=Reader(url))


def test_planners_and_callers_get_a_storage_meta(url):
    class Reading(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            assert storage_meta.checkpoint_id == f"{url}@1"
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

    writer = Writer(url, 1, planner=Reading(), metrics={"loss": 2})
    saved = dcp.async_save({"w": torch.ones(2)}, storage_writer=writer, planner=Reading()).result()
    read = Reader(url).read_metadata().storage_meta
    assert (read.checkpoint_id, read.save_id) == (f"{url}@1", saved.storage_meta.save_id)
    assert read.load_id
    assert ckptd.open(url).checkpoints()[0].metrics == {"loss": 2}


def save_through_helpers(url):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    how = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    try:
        for step in (1, 2):
            state = make_state(step)
            future = dcp.async_save(state, storage_writer=Writer(url, step), **how)
            state["list"][0].zero_()
            future.result()
            assert ckptd.open(url, group=None).latest() == step
        assert not state["list"][0].is_shared()
        with pytest.raises(BaseException, match="pass planner= to both"):
            dcp.async_save(state, storage_writer=Writer(url, 3), planner=Renaming(), **how).result()
        wanted = gathered(make_state(2))
        del state["object"], wanted["object"]
        dcp.load(state, storage_reader=Reader(url))
        assert_same(gathered(state), wanted)
    finally:
        for helper in multiprocessing.active_children():
            helper.kill()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.full
def test_the_process_checkpointer_saves_what_was_captured(url, size):
    on_ranks(size, save_through_helpers, url)
    assert steps(url) == [1, 2]
