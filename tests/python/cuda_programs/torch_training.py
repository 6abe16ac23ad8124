"""Trains for ever, in a CUDA graph that it captures again and again.

With `eager` it has no graph, with `workers` its loader forks, and `nccl` makes it a single rank.
"""

import itertools
import sys
import tempfile

import torch

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
layers = [torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU()) for _ in range(8)]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
given = torch.zeros(1024, 2048, device="cuda")
data = torch.utils.data.TensorDataset(torch.randn(4, 1024, 2048))
workers = {"num_workers": 2, "persistent_workers": True} if "workers" in sys.argv else {}
loader = torch.utils.data.DataLoader(data, None, **workers)
if "nccl" in sys.argv:
    torch.distributed.init_process_group(
        "nccl", "file://" + tempfile.mktemp(), rank=0, world_size=1
    )
graphs = "eager" not in sys.argv


def step():
    optimizer.zero_grad()
    loss = (model(given) - given.flip(1)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


with torch.cuda.stream(torch.cuda.Stream()):
    step()
    for _ in itertools.count():
        if graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                loss = step()
        for (batch,) in loader:
            given.copy_(batch)
            if graphs:
                graph.replay()
            else:
                loss = step()
            if "nccl" in sys.argv:
                torch.distributed.all_reduce(loss.detach())
            print(loss.item().hex(), flush=True)
