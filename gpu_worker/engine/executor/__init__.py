"""Execution of a scheduled step on the model, and profiling of the memory that a step needs."""
