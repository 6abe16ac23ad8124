"""Compressed checkpoints, from Python and from `ckpt`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckptd
from ckptd._run.client import RunClient
from ckptd._state.load_plan import LoadPlan
from support import assert_same, ckpt


def weights(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return {"w": (0.02 * torch.randn(700, 1001)).to(dtype)}


def stored_share(url):
    (listed,) = ckpt("ls", url)["checkpoints"]
    return listed["stored_bytes"] / listed["bytes"]


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.72), (torch.float32, 0.88)])
def test_weights_shrink_and_come_back_equal(url, dtype, most):
    state = weights(dtype)
    with ckptd.open(url, compression="on") as run:
        saved = run.save(state, 1)
        assert saved.bytes_on_link < most * saved.bytes_sent
    assert stored_share(url) < most
    with ckptd.open(url, compression="off") as run:
        assert_same(run.load(), state)
        assert run.save(state, 2).bytes_sent == 0
        plain = run.save({"w": -state["w"]}, 3)
        assert plain.bytes_on_link == plain.bytes_sent > 0


@pytest.mark.parametrize("wrong", ["zstd", True])
def test_an_unknown_compression_is_refused(url, wrong):
    with pytest.raises(ckptd.Error, match="compression"):
        ckptd.open(url, compression=wrong)


def test_a_pushed_model_stays_compressed_through_cp_and_is_pulled_whole(url):
    save_file(weights(), "model.safetensors")
    ckpt("push", "model.safetensors", f"{url}/plain", "--compression", "off")
    ckpt("push", "model.safetensors", f"{url}/small", "--compression", "on")
    ckpt("cp", f"{url}/small", f"{url}/copy")
    assert stored_share(f"{url}/plain") == 1
    assert stored_share(f"{url}/copy") == stored_share(f"{url}/small") < 0.72
    ckpt("verify", f"{url}/copy")
    ckpt("pull", f"{url}/copy", "pulled")
    assert Path("pulled/model.safetensors").read_bytes() == Path("model.safetensors").read_bytes()


def test_boxes_of_a_tensor_are_loaded_alone(url):
    state = weights()
    with ckptd.open(url, compression="on") as run:
        run.save(state, 1)
    client = RunClient.open_reader(url, {})
    with client.find(1) as stored:
        node, plan = stored.root.children["w"], LoadPlan(stored, stored.root)
        boxes = plan.load_boxes(node, "cpu", [[(0, 10), (0, 1001)], [(20, 700), (100, 200)]])
        nothing = plan.load_boxes(node, "cpu", [])
        plan.transfer()
    client.close()
    loaded = boxes()
    assert_same(loaded[:10], state["w"][:10])
    assert_same(loaded[20:, 100:200], state["w"][20:, 100:200])
    assert nothing().is_meta
