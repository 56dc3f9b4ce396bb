"""Connections to the database, helpers for queries, and the tables."""
