"""Checks and times the GPU path: `python -m benchmarks.gpu`."""
