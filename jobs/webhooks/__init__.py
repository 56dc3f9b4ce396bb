"""Webhooks: events, where they go, and how they get there."""
