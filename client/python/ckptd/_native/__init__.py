"""libckpt's C ABI through ctypes, and Python owners for its handles. It knows no tensors."""
