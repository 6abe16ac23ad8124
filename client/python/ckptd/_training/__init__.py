"""What adapters for training loops share. It needs PyTorch."""
