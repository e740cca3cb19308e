"""Compiling and launching kernels. Nothing here knows PyTorch or NumPy."""
