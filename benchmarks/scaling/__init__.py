"""Compares Headrace's autoscaler with scaling on queue length, in a simulation."""
