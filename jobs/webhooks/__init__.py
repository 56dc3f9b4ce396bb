"""Webhook endpoints, the outbox of events, and their delivery."""
