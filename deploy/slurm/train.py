"""A data-parallel job that saves and stops on a signal. train.sbatch starts one for each GPU."""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ckptd.torch

MORE_TO_DO = 75


def train(url: str, steps: int, device: torch.device) -> int:
    """Returns the last step, which is durable."""
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())

    with ckptd.torch.Checkpointer(url, model=model, optimizer=optimizer, keep_last=3) as ckpt:
        step = ckpt.resume()
        if dist.get_rank() == 0:
            print(f"starting after step {step}", flush=True)
        stop = ckpt.preempted()
        while step < steps and not stop:
            batch = torch.randn(32, 256, device=device)
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            step += 1

            stop = ckpt.preempted()  # All ranks get one answer, and so save the same step.
            if stop or step == steps or step % 1000 == 0:
                ckpt.save(step)
    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="ckpt://HOST/RUN")
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["SLURM_LOCALID"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", rank=rank, world_size=size)
    step = train(arguments.url, arguments.steps, device)
    dist.destroy_process_group()
    if rank == 0:
        print(f"step {step} is durable", flush=True)
    return 0 if step >= arguments.steps else MORE_TO_DO


if __name__ == "__main__":
    sys.exit(main())
