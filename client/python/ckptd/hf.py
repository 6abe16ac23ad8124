"""Checkpoints for transformers' Trainer and its subclasses.

ckptd.hf.attach(trainer, "./checkpoints")
trainer.train()
"""

from ._adapters.hf.trainer import attach

__all__ = ["attach"]
