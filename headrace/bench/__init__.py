"""`headrace bench` measures a running service's throughput and latency at rising arrival rates."""
