"""Headrace's benchmarks. They are not installed with the package, so run them from a checkout."""
