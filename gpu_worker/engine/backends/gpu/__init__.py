"""The GPU backends: Triton kernels, with either Triton or flash-attn for attention."""
