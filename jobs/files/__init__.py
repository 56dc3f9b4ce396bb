"""Uploaded files. They are stored in the database, so processes need no shared disk."""
