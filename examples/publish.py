"""A trainer publishes its weights after every step, and two followers keep up with it.

Usage: python publish.py [FOLDER or ckpt://HOST/RUN] [--steps N]
"""

import argparse
import multiprocessing

import torch

import ckptd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model() -> torch.nn.Module:
    layers = torch.nn.Linear(512, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 512)
    return torch.nn.Sequential(*layers).to(DEVICE)


def train(url: str, steps: range) -> None:
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with ckptd.open(url, deltas=True, keep_last=20) as run:
        for step in steps:
            inputs = torch.randn(32, 512, device=DEVICE)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs).backward()
            optimizer.step()
            weights = {name: one.bfloat16() for name, one in model.state_dict().items()}
            report = run.save(weights, step)
            print(f"trainer: step {step} sent {report.bytes_sent} of {report.bytes} bytes")


def follow(url: str, name: str, steps: range) -> None:
    model = make_model().bfloat16()
    with ckptd.open(url) as run:
        for step in run.follow(after=steps[0] - 1, timeout=60):
            if step not in steps:
                continue
            update = run.fetch(model.state_dict(), step)  # The model could go on serving.
            report = update.apply()
            print(f"{name}: step {step} took {report.bytes_sent} bytes")
            if step == steps[-1]:
                return
    raise TimeoutError("the trainer has stopped")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="./policy")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    with ckptd.open(arguments.url) as run:
        first = (run.latest() or 0) + 1
    steps = range(first, first + arguments.steps)
    spawn = multiprocessing.get_context("spawn")
    followers = [
        spawn.Process(target=follow, args=(arguments.url, name, own), daemon=True)
        for name, own in (("eager follower", steps), ("slow follower", steps[::3]))
    ]
    for follower in followers:
        follower.start()
    train(arguments.url, steps)
    for follower in followers:
        follower.join()
    return int(any(follower.exitcode for follower in followers))


if __name__ == "__main__":
    raise SystemExit(main())
