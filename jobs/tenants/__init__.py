"""Tenants, their quotas and their API keys."""
