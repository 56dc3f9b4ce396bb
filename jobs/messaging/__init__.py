"""Messaging through the broker: the queues of job ids, and signals between processes."""
