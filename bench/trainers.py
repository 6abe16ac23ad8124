"""What a save costs transformers' Trainer and Lightning on a GPU, with ckptd and with their files.

    trainers.py DIR      scratch files go under DIR

Every step ends by waiting for the GPU, so time that a save takes from the CPU is not hidden.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers

import ckptd.hf
import ckptd.lightning
from harness import Figures, serve

INTERVAL = 40  # Steps, which is long enough for a save to become durable.
QUIET = 8  # The steps at the end of an interval, which give a step's usual time.
BATCH = 8
TOKENS = torch.randint(0, 50257, (4096, 1024))


def gpt2() -> Any:
    """With AdamW, its state has 3.97 GiB."""
    config = transformers.GPT2Config(n_layer=24, n_embd=1024, n_head=16, use_cache=False)
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(config).train()


class Clock:
    def __init__(self) -> None:
        self.starts: list[float] = []

    def tick(self, *_: object, **__: object) -> None:
        torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    def added(self) -> list[float]:
        """By each save but the first, in ms. A save follows the last step of an interval."""
        steps = [1000 * (end - start) for start, end in itertools.pairwise(self.starts)]
        firsts = range(2 * INTERVAL - 1, len(steps) - INTERVAL + 1, INTERVAL)
        spans = [steps[first : first + INTERVAL] for first in firsts]
        return [
            sum(span[:-QUIET]) - (INTERVAL - QUIET) * statistics.mean(span[-QUIET:])
            for span in spans
        ]


def with_transformers(url: str | None, folder: Path, steps: int, clock: Clock) -> None:
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=INTERVAL,
        save_total_limit=1,
        per_device_train_batch_size=BATCH,
        bf16=True,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    callback = transformers.TrainerCallback()
    callback.on_step_begin = clock.tick
    trainer = transformers.Trainer(gpt2(), arguments, train_dataset=data, callbacks=[callback])
    if url:
        ckptd.hf.attach(trainer, url)
    trainer.train()


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.model, self._clock = gpt2(), clock

    def training_step(self, tokens: torch.Tensor) -> Any:
        self._clock.tick()
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


def with_lightning(url: str | None, folder: Path, steps: int, clock: Clock) -> None:
    trainer = lightning.Trainer(
        max_steps=steps,
        callbacks=[
            lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=INTERVAL)
        ],
        precision="bf16-mixed",
        devices=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if url:
        ckptd.lightning.attach(trainer, url)
    data: Any = TOKENS
    trainer.fit(Module(clock), torch.utils.data.DataLoader(data, BATCH))


def main(scratch: str) -> int:
    warnings.simplefilter("ignore", UserWarning)
    print(f"\nOn the {torch.cuda.get_device_name()}, with PyTorch {torch.__version__},", end=" ")
    print(f"transformers {transformers.__version__} and Lightning {lightning.__version__}")
    figures = Figures()
    for name, train in (("Trainer", with_transformers), ("Lightning", with_lightning)):
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            serve(Path(folder, "store")) as server,
        ):
            for way, url, saves in (("ckptd", server.url, 7), ("its own files", None, 2)):
                clock = Clock()
                train(url, Path(folder, "files"), (saves + 2) * INTERVAL, clock)
                figures.samples[f"{name}, {way}"] = clock.added()
                torch.cuda.empty_cache()
        print("Time added to training by one save, in ms:")
        figures.show(name)
        ours = figures.median(f"{name}, ckptd")
        figures.at_most(f"{name}, ms", ours, 50)
        figures.at_most(f"{name} / its own", ours / figures.median(f"{name}, its own files"), 0.05)
    return 0 if figures.all_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
