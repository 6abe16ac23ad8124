"""Checkpoints for Lightning's Trainer.

ckptd.lightning.attach(trainer, "./checkpoints")
trainer.fit(model, loader)
"""

from ._adapters.lightning.trainer import attach

__all__ = ["attach"]
