"""A real model through push, a restart and pull. It downloads 550 MB, so it runs only by name."""

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import Server, ckpt


def logits(folder):
    tokens = AutoTokenizer.from_pretrained(folder)("A checkpoint never tears", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(folder).eval()(**tokens).logits


def test_gpt2_gives_equal_logits(tmp_path):
    files = ["*.json", "*.txt", "model.safetensors"]
    original = snapshot_download("openai-community/gpt2", allow_patterns=files)
    with Server(tmp_path / "store") as server:
        ckpt("push", original, f"{server.url}/gpt2")
    with Server(tmp_path / "store") as server:
        ckpt("pull", f"{server.url}/gpt2", tmp_path / "pulled")
    assert torch.equal(logits(tmp_path / "pulled"), logits(original))
