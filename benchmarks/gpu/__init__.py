"""Checks and times the GPU backends. Run it with `python -m benchmarks.gpu`."""
