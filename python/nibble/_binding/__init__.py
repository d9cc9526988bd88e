"""The C libraries through ctypes, on PyTorch tensors or NumPy arrays. It needs no PyTorch."""
