"""Benchmarks of `headrace map`."""
