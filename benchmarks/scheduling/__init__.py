"""Benchmarks of job scheduling: priorities, fairness, overload, prefix affinity and dispatch."""
