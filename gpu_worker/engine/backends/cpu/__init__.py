"""The tuned CPU path: the Python side of the kernels in `csrc/`."""
