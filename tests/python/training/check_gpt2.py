"""A real model through every way in and out. It downloads 550 MB, so it runs only by name."""

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ckptd.__main__ import main
from support import Server, ckpt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def original():
    files = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download("openai-community/gpt2", allow_patterns=files)


def logits(folder, model=None):
    tokens = AutoTokenizer.from_pretrained(folder)("A checkpoint never tears", return_tensors="pt")
    return (model or AutoModelForCausalLM.from_pretrained(folder)).eval()(**tokens).logits


def test_push_a_restart_cp_and_pull_give_equal_logits(original, tmp_path):
    with Server(tmp_path / "store") as server:
        ckpt("push", original, f"{server.url}/gpt2")
    with Server(tmp_path / "store") as server:
        ckpt("cp", f"{server.url}/gpt2", "./copy")
    ckpt("pull", "./copy", "pulled")
    assert main(["export", "./copy", "exported", "--format", "hf"]) == 0
    for folder in ("pulled", "exported"):
        assert torch.equal(logits(folder), logits(original))


@pytest.mark.parametrize("source", ["in.pt", "pytorch_model.bin", "in.ckpt", "dcp"])
def test_every_import_and_export_gives_equal_logits(original, url, source):
    weights = AutoModelForCausalLM.from_pretrained(original).state_dict()
    files = {
        "in.pt": {"model": weights, "step": 3},
        "pytorch_model.bin": weights,
        "in.ckpt": {"state_dict": weights, "pytorch-lightning_version": lightning.__version__},
    }
    if source in files:
        torch.save(files[source], source)
    else:
        dcp.save({"model": weights}, checkpoint_id=source)
    assert main(["import", source, url]) == 0
    wanted = logits(original)

    assert main(["export", url, "hf", "--format", "hf", "--config", original]) == 0
    assert torch.equal(logits("hf"), wanted)

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(original))
    assert main(["export", url, "out", "--format", "dcp"]) == 0
    dcp.load({"model": model.state_dict()}, checkpoint_id="out")
    assert torch.equal(logits(original, model), wanted)

    model.load_state_dict({name: torch.zeros_like(one) for name, one in weights.items()})
    assert main(["export", url, "out.pt"]) == 0
    model.load_state_dict(torch.load("out.pt", weights_only=True)["model"])
    assert torch.equal(logits(original, model), wanted)
