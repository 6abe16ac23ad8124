"""Two processes take turns at a tensor that they share by CUDA's IPC, for ever."""

import torch
import torch.multiprocessing


def triple(pipe):
    shared = pipe.recv()
    while pipe.recv():
        pipe.send(shared.mul_(3).remainder_(1_000_003).sum().item())


if __name__ == "__main__":
    spawning = torch.multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    spawning.Process(target=triple, args=(theirs,), daemon=True).start()
    shared = torch.arange(1 << 22, device="cuda")
    ours.send(shared)
    while True:
        before = shared.add_(1).sum().item()
        ours.send(True)
        print(before, ours.recv(), flush=True)
