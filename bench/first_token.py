"""From nothing on the GPU to a transformers model's first token, beside from_pretrained.

The model has the shapes of Llama 3 8B and random weights. Each load is made by a new process, which
has imported its modules and not yet touched CUDA. Reads from disk start cold.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import ckptd
from harness import Figures, ckpt, serve
from peers import sync_and_forget

T = TypeVar("T")


def in_a_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def make_model(folder: Path, layers: int) -> str:
    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=layers
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    size = sum(tensor.nbytes for tensor in model.parameters())
    return f"On the {torch.cuda.get_device_name()}, a model of {size / 2**30:.1f} GiB"


def from_files(folder: Path) -> Any:
    return LlamaForCausalLM.from_pretrained(folder, device_map="cuda")


def from_ckptd(url: str) -> Any:
    with ckptd.open(url) as run:
        config = LlamaConfig.from_dict(json.loads(run.load(select="config.json")))
        weights = dict(run.tensors(device="cuda"))
    return LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, device_map="cuda"
    )


def first_token(load: Callable[[Any], Any], where: object) -> tuple[float, list[int]]:
    """Its time, and then more tokens, to compare."""
    began = time.perf_counter()
    model = load(where)
    tokens = torch.arange(1000, 1016, device="cuda")[None]
    with torch.inference_mode():
        times = []
        for _ in range(4):
            token = model(tokens).logits[0, -1].argmax().item()
            times.append(time.perf_counter() - began)
            tokens = torch.cat([tokens, tokens.new_tensor([[token]])], 1)
    return times[0], tokens[0].tolist()


def compare(store: str, folder: Path, model: Path, rounds: int, figures: Figures) -> None:
    with serve(folder / "store") as server:
        ckpt("push", str(model), server.url)
        answers = set()
        for _ in range(rounds):
            for name, load, where in (
                ("from_pretrained", from_files, model),
                ("ckptd", from_ckptd, server.url),
            ):
                sync_and_forget(model, forget=True)
                seconds, tokens = in_a_new_process(first_token, load, where)
                figures.samples[f"{store}: {name}, s"].append(seconds)
                answers.add(tuple(tokens))
    if len(answers) != 1:
        raise RuntimeError(f"the tokens differ: {answers}")
    figures.show(store)
    figures.compare(f"{store}: from_pretrained, s", f"{store}: ckptd, s", 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", help="scratch files for the disk go under it")
    parser.add_argument("--layers", type=int, default=35)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    figures = Figures()
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs,
        tempfile.TemporaryDirectory(dir=options.dir) as disk,
    ):
        first, second = Path(tmpfs, "model"), Path(disk, "model")
        print(f"\n{in_a_new_process(make_model, first, options.layers)}")
        compare("tmpfs", Path(tmpfs), first, options.rounds, figures)
        shutil.copytree(first, second)
        compare("disk", Path(disk), second, options.rounds, figures)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
