"""Workloads through the whole service, beside their floor and other engines."""
