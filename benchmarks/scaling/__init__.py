"""Replays traffic through the real scaling rule, and through thresholds on the queue's length."""
