"""Trains a small model and saves checkpoints. Kill it and run it again, and it resumes.

Usage: python train.py [FOLDER or ckpt://HOST/RUN] [--steps N]
"""

import argparse
import time

import torch

import ckptd.torch

SAVE_EVERY = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="./checkpoints")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=500, gamma=0.5)

    with ckptd.torch.Checkpointer(
        arguments.url, model=model, optimizer=optimizer, extra={"scheduler": scheduler}, keep_last=3
    ) as checkpointer:
        # Restores the latest checkpoint and returns its step, or returns 0 if there is none.
        last_step = checkpointer.resume()

        for step in range(last_step + 1, arguments.steps + 1):
            inputs = torch.randn(32, 8, device=device)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            time.sleep(0.01)  # Only so that you have time to kill the script.

            if step % SAVE_EVERY == 0:
                # Training goes on while the checkpoint is written.
                checkpointer.save(step, metrics={"loss": loss})
                print(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
