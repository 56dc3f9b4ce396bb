"""The CPU backend: the Python side of the C++ kernels in `csrc/`."""
