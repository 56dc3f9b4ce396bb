"""Compares the service's time on a workload with a lower bound and with other engines."""
