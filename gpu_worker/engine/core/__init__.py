"""Schedules sequences and their KV cache pages. It is plain Python, with no tensors."""
