"""The durable job queue. All SQL and all broker traffic are in this package."""
