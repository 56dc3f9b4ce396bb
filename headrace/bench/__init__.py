"""`headrace bench`: the throughput and latency of a running service, at rising rates."""
