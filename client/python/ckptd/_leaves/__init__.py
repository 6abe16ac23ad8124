"""The leaves of a state, one at a time: tensors, NumPy arrays and plain values."""
