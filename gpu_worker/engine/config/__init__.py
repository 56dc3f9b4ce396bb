"""Descriptions of models, read from their config files. Nothing here loads weights."""
