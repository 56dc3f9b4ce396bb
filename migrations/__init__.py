"""Alembic revisions, and the functions that apply them."""
