"""The checkpoint manager for TorchTitan."""
