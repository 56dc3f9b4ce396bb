"""The scenarios of docs/scheduling.md."""
