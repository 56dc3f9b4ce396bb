"""Measures the service's own overhead on batches, using an engine that does no work."""
