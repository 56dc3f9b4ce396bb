"""The GPU backends: our Triton kernels, with or without flash-attn for the attention itself."""
