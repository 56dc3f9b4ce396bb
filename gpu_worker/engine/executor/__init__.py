"""Runs a scheduled step on the model, and measures how much memory that needs."""
