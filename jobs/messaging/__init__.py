"""All use of the broker: the queues of job ids, and signals between processes."""
