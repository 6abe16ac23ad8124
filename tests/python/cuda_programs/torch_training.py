"""Trains for ever, with a loader's workers, in a CUDA graph that it captures again and again."""

import itertools
import sys

import torch

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
layers = [torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU()) for _ in range(8)]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
given = torch.zeros(1024, 2048, device="cuda")
data = torch.utils.data.TensorDataset(torch.randn(4, 1024, 2048))
loader = torch.utils.data.DataLoader(data, None, num_workers=2, persistent_workers=True)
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
            print(loss.item().hex(), flush=True)
