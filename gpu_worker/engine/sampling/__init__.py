"""Sampling, which turns logits into tokens."""
