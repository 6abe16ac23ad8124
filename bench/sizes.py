"""sizes.py DIR: how far real models and real training state compress. It downloads two models."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptd
from harness import Figures, serve

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
STEPS = 10


def training_state(name: str) -> dict[str, Any]:
    """In f32, after some steps of AdamW on the text of the project's docs."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    text = (Path(__file__).parents[1] / "docs/getting-started.md").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text, verbose=False))
    for batch in tokens[: STEPS * 128].view(STEPS, 1, -1):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def main(scratch: str) -> int:
    figures = Figures()
    print("\nStored bytes, as a share of the tensors' own:")
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        serve(Path(folder, "store")) as server,
        ckptd.open(server.url, compression="on", incremental=False, keep_last=1) as run,
    ):

        def share(state: object) -> float:
            report = run.save(state, (run.latest() or 0) + 1)
            return report.bytes_on_link / report.bytes_sent

        for name in MODELS:
            weights = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).state_dict()
            figures.at_most(f"{name}, bf16 weights", share(weights), 0.72)
            figures.at_most(f"{name}, f32 training state", share(training_state(name)), 0.88)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
