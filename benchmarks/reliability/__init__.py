"""Measures the cost of resuming jobs, saving checkpoints and refusing oversized input."""
