"""Constrained decoding: whether answers end and validate, and what it costs."""
