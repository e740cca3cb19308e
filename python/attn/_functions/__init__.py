"""The attention functions, each a thin wrapper over a kernel in ../kernels."""
