"""A checkpoint manager for TorchTitan, to choose in its config.

config.checkpointer = ckptd.torchtitan.CheckpointManager.Config(url="./checkpoints", interval=100)
"""

from ._adapters.torchtitan.manager import CheckpointManager

__all__ = ["CheckpointManager"]
