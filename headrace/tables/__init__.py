"""Reads and writes tables, a block of rows at a time, and leaves their values as they are."""
