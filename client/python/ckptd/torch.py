"""Checkpoints for a PyTorch training loop.

with ckptd.torch.Checkpointer(url, model=model, optimizer=opt, extra={"sched": sched}) as ckpt:
    for step in range(ckpt.resume() + 1, steps + 1):
        train_step()
        if step % 100 == 0:
            ckpt.save(step)
"""

from ._adapters.checkpointer import Checkpointer

__all__ = ["Checkpointer"]

Checkpointer.__module__ = __name__  # For reprs and pickles.
