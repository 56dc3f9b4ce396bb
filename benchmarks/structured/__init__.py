"""Measures whether schema-constrained answers finish and validate, and how fast they decode."""
