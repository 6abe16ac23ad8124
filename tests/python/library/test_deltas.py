"""Publishing differences, and following them with fetch and apply."""

import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptd
from support import CHECKOUT, assert_same, ckpt, must, needs_gpu, on_ranks


def weights_at(step, device="cpu"):
    random = torch.Generator().manual_seed(0)
    values = torch.randn(600, 512, generator=random) * 0.02
    for _ in range(step):
        values += torch.randn(600, 512, generator=random) * 5e-7
    return {"w": values.bfloat16().to(device), "bias": torch.full((3,), step).to(device)}


def blank(device="cpu"):
    return {name: torch.zeros_like(one) for name, one in weights_at(0, device).items()}


SMALL = 20_000


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_follower_takes_only_differences_and_writes_only_in_apply(url, device):
    state = blank(device) | {"epoch": -1}
    address = state["w"].data_ptr()
    with ckptd.open(url, deltas=True, keep_last=1) as trainer, ckptd.open(url) as follower:
        for step in range(4):
            saved = trainer.save(weights_at(step, device) | {"epoch": step}, step)
            update = follower.fetch(state)
            assert (update.step, state["epoch"], state["bias"][0]) == (
                step,
                step - 1,
                max(step - 1, 0),
            )
            report = update.apply()
            assert_same(state, weights_at(step, device) | {"epoch": step})
            assert (saved.bytes_sent < SMALL) == (report.bytes_sent < SMALL) == (step > 0)
        assert state["w"].data_ptr() == address
        with pytest.raises(ckptd.InvalidArgument, match="fetch another"):
            update.apply()


def test_a_step_is_an_ordinary_checkpoint(url):
    with ckptd.open(url, deltas=True) as run:
        for step in range(3):
            run.save(weights_at(step), step)
        run.remove(0)
        run.remove(1)
    ckpt("verify", url)
    ckpt("cp", url, "./copy")
    ckpt("pull", "./copy", "pulled")
    ckpt("push", "pulled", "./pushed")
    with ckptd.open("./pushed") as run:
        assert_same(run.load(), weights_at(2))


def test_an_update_is_refused_if_the_state_does_not_fit_or_has_changed(url):
    with ckptd.open(url, deltas=True) as run:
        for step in range(2):
            run.save({"model": weights_at(step)}, step)
        state = weights_at(0)
        with pytest.raises(ckptd.Mismatch, match='the state lacks "model/bias"'):
            run.fetch({"w": state["w"]}, select="model")
        assert run.fetch({"w": blank()["w"]}, select="model", strict=False).apply().unread == [
            "model/bias"
        ]
        update = run.fetch(state, select="model")
        state["w"][0, 0] = 5
        with pytest.raises(ckptd.Error, match="nothing was written"):
            update.apply()
        assert state["bias"][0] == 0
        run.fetch(state, select="model").apply()
        assert_same(state, weights_at(1))
    with pytest.raises(ckptd.InvalidArgument, match="deltas need incremental"):
        ckptd.open(url, deltas=True, incremental=False)


def offload_and_load(model):
    kept, storage = model.w.clone(), model.w.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    model.w.data.copy_(kept)


@pytest.mark.parametrize(
    "move",
    [
        lambda model, _: model.float().bfloat16(),
        lambda model, _: model.share_memory(),
        lambda model, _: offload_and_load(model),
        lambda model, state: state.update(w=model.w.detach().clone()),
    ],
)
def test_an_update_is_refused_if_a_tensor_has_moved(url, move):
    model = torch.nn.ParameterDict({"w": weights_at(0)["w"]})
    state = dict(model.named_parameters())
    with ckptd.open(url, deltas=True) as run:
        for step in range(2):
            run.save({"w": weights_at(step)["w"]}, step)
        with pytest.raises(ckptd.Mismatch, match=r"give its state_dict\(\)"):
            run.fetch(model)
        update = run.fetch(state)
        move(model, state)
        with pytest.raises(ckptd.Mismatch, match='"w" got other memory'):
            update.apply()
        run.fetch(state).apply()
    assert_same(state["w"].detach(), weights_at(1)["w"])


def publish_rows_and_follow_columns(url):
    mesh = init_device_mesh("cpu", (2,))
    state = {"w": distribute_tensor(blank()["w"], mesh, [Shard(1)])}
    sent = []
    with ckptd.open(url, deltas=True) as trainer, ckptd.open(url) as follower:
        for step in range(3):
            whole = weights_at(step)["w"]
            saved = trainer.save({"w": distribute_tensor(whole, mesh, [Shard(0)])}, step)
            sent.append(saved.bytes_sent + follower.fetch(state).apply().bytes_sent)
            assert_same(state["w"].full_tensor(), whole)
        update = follower.fetch(state, 2)
        if follower.rank == 1:
            state["w"].to_local().zero_()
        with pytest.raises(ckptd.Corrupt, match="the ranks may now hold different steps"):
            update.apply()
    return sent


def test_a_follower_may_be_sharded_otherwise(url):
    for sent in on_ranks(2, publish_rows_and_follow_columns, url):
        assert max(sent[1:]) < SMALL < sent[0]


@needs_gpu
def test_a_cuda_graph_sees_the_new_weights(url):
    state, graph = blank("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = state["w"] * 2
    with ckptd.open(url, deltas=True) as run:
        for step in range(3):
            run.save(weights_at(step, "cuda"), step)
            run.fetch(state).apply()
            graph.replay()
            assert_same(doubled, weights_at(step, "cuda")["w"] * 2)


@pytest.mark.full
def test_the_example_has_a_trainer_and_two_followers():
    said = must(sys.executable, CHECKOUT / "examples/publish.py", "--steps", "4")
    taken = [int(line.split()[-2]) for line in said.splitlines() if "follower: step 4" in line]
    assert len(taken) == 2
    assert max(taken) < 1 << 20
