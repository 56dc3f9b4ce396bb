"""Batches: a file of requests, each of which runs as a job."""
