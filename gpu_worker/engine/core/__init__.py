"""Scheduling of sequences and their KV cache pages, in plain Python with no tensors."""
